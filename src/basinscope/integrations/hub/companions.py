"""All that a merged folder holds beside its weights, taken from the fine-tunes.

What any fine-tune has changed from the base is kept. Stop tokens and named chat templates add up,
and a conflict that has no sensible outcome is refused before the merge begins.
"""

import json
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from basinscope.errors import BasinscopeError
from basinscope.runtime.logs import attempt
from basinscope.weights.pretrained.loading import is_whole_model, load_config, read_settings
from basinscope.weights.pretrained.numbering import token_count, tokenizer_place, vocabulary_at
from basinscope.weights.pretrained.settings import CONTEXT, portable_differences

_TOKENIZER = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*tokens*.json")
_PROCESSOR = ("*processor_config.json", "chat_template.json")
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_CONFIG, _GENERATION = "config.json", "generation_config.json"
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_SPECIAL_TOKENS = ("eos_token", "bos_token", "pad_token")
_OTHER_WAY = "or write the weights alone, with --out NAME.safetensors"
_ANY_NUMBER = 2**62


def folder_of(name: str, *, download: bool = False) -> Path | None:
    """Where the files of a pretrained model lie on this machine."""
    from huggingface_hub import snapshot_download

    if (path := Path(name).expanduser()).is_file():
        is_part = path.name.startswith(("model", "pytorch_model", "adapter_model"))
        return path.parent if is_part and any(path.parent.glob("*config.json")) else None
    if not name or path.is_dir():
        return path if name else None
    small = [*_TOKENIZER, *_PROCESSOR, "*config.json", "*.jinja"]
    try:
        return Path(snapshot_download(name, local_files_only=not download, allow_patterns=small))
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class _Saved:
    """One model's files. An adapter has those of its base, where it has none of its own."""

    name: str
    folders: tuple[Path, ...]

    @classmethod
    def at(cls, *names: str, download: bool = False) -> "_Saved":
        folders = []
        for folder in filter(None, (folder_of(name, download=download) for name in names)):
            base = read_settings(folder / "adapter_config.json").get("base_model_name_or_path")
            folders += [folder, folder_of(base or "", download=download)]
        return cls(names[0], tuple(filter(None, folders)))

    def files(self, *patterns: str) -> dict[str, Path]:
        """From the first folder that has any."""
        found = ([f for p in patterns for f in folder.glob(p)] for folder in self.folders)
        return {file.name: file for file in next(filter(None, found), []) if file.is_file()}

    def settings(self, name: str) -> dict[str, Any]:
        file = self.files(name).get(name)
        return read_settings(file) if file else {}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        with attempt(f"reading the tokenizer of {self.name}", BasinscopeError):
            for file in self.files(*_TOKENIZER).values():
                return vocabulary_at(str(file.parent), _ANY_NUMBER)
        return {}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        files = self.files(*_TOKENIZER)
        return {
            key: token["content"] if isinstance(token, dict) else token
            for name in reversed(_TOKENIZER_SETTINGS)
            for key, token in (read_settings(files[name]) if name in files else {}).items()
            if key in _SPECIAL_TOKENS and token
        }

    @cached_property
    def templates(self) -> dict[str, str]:
        for folder in self.folders:
            files = {file.stem: file for file in sorted(folder.glob(f"{_MORE_TEMPLATES}/*.jinja"))}
            if (folder / _TEMPLATE).is_file():
                files["default"] = folder / _TEMPLATE
            if files:
                return {name: file.read_text("utf-8") for name, file in files.items()}
            inline = read_settings(folder / _TOKENIZER_SETTINGS[0]).get("chat_template")
            if isinstance(inline, list):
                return {each["name"]: each["template"] for each in inline}
            if inline:
                return {"default": inline} if isinstance(inline, str) else dict(inline)
        return {}


class Companions:
    """The files and settings for a merge of `tuned`, whose weights are numbered as in `model`.

    A name that starts with `hub` is fetched from there.
    """

    def __init__(self, model: Any, tuned: Sequence[str], base: str | None, hub: str) -> None:
        def saved(name: str) -> _Saved:
            return _Saved.at(name.removeprefix(hub), download=name.startswith(hub))

        self._model, self._tuned = model, [each for each in map(saved, tuned) if each.folders]
        self._own = _Saved.at(tokenizer_place(model), model.name_or_path)
        self._base = saved(base or model.name_or_path)
        roots = {each.folders[0].resolve() for each in self._tuned}
        if base is None and roots.intersection(each.resolve() for each in self._base.folders):
            self._base = _Saved("", ())  # The model is one of the fine-tunes.
        self._tokenizer = self._find_tokenizer()
        self._templates = self._agreed("chat template", lambda each: each.templates)
        for name in (name for name in self._templates if Path(name).name != name):
            raise BasinscopeError(f"A chat template is called {name!r}. Give it a plain name.")
        self._processor = self._agreed("file", _processor_settings)
        self._labels = self._find_labels()
        self._settings = self._find_settings()

    def write(self, folder: Path) -> None:
        """Complete a folder that `save_pretrained` has written."""
        for name, file in self._tokenizer.files(*_TOKENIZER).items():
            shutil.copyfile(file, folder / name)
        special = {key: found[0][1] for key, found in self._changes(self._special_tokens).items()}
        for file in filter(Path.is_file, (folder / name for name in _TOKENIZER_SETTINGS)):
            kept = {
                key: value for key, value in read_settings(file).items() if key != "chat_template"
            }
            _write_json(file, kept | special)
        for name, template in self._templates.items():
            file = folder / (_TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}/{name}.jinja")
            file.parent.mkdir(exist_ok=True)
            file.write_text(template, "utf-8")
        for name, settings in self._processor.items():
            _write_json(folder / name, settings)
        if (folder / _CONFIG).is_file():
            _write_json(folder / _CONFIG, self._config(read_settings(folder / _CONFIG)))
        if self._model.can_generate() and (settings := self._generation()):
            _write_json(folder / _GENERATION, settings)

    def _changes(
        self, read: Callable[[_Saved], Mapping[str, Any]]
    ) -> dict[str, list[tuple[str, Any]]]:
        """For each key, the fine-tunes whose value is not the base's, with that value."""
        base, changes = read(self._base), dict[str, list[tuple[str, Any]]]()
        for each in self._tuned:
            for key, value in read(each).items():
                if value != base.get(key):
                    changes.setdefault(key, []).append((each.name, value))
        return changes

    def _agreed(self, what: str, read: Callable[[_Saved], Mapping[str, Any]]) -> dict[str, Any]:
        """All that the fine-tunes have, with each change to the base. Two changes conflict."""
        found = {key: value for each in self._tuned for key, value in read(each).items()}
        for key, ((first, value), *others) in self._changes(read).items():
            if other := next((name for name, theirs in others if theirs != value), None):
                raise BasinscopeError(
                    f"{first} and {other} differ in the {what} {key!r}, and the merged folder can "
                    f"hold only one. Give both the one that you want, {_OTHER_WAY}."
                )
            found[key] = value
        return found or dict(read(self._own))

    def _find_tokenizer(self) -> _Saved:
        """The one that numbers the tokens as the model does, and has all that were added."""
        own, rows = self._own.vocabulary, token_count(self._model.config)

        def fits(each: _Saved) -> bool:
            numbers = each.vocabulary.items()
            is_alike = all(own[t] == n if t in own else n < rows for t, n in numbers)
            return is_alike and len(numbers) >= len(own) and bool(each.files(*_TOKENIZER))

        known = (self._base.vocabulary or own).keys()
        chosen = max(
            [*filter(fits, self._tuned), self._own],
            key=lambda each: (len(each.vocabulary.keys() - known), each is not self._own),
        )
        for each in self._tuned if chosen.vocabulary else ():
            if lost := each.vocabulary.keys() - chosen.vocabulary.keys() - known:
                raise BasinscopeError(
                    f"{each.name} has the token {min(lost)!r}, which the tokenizer of "
                    f"{chosen.name} lacks, so no one tokenizer serves the merge. Make the "
                    f"fine-tune with all the tokens the SPEC, {_OTHER_WAY}."
                )
        return chosen

    def _special_tokens(self, saved: _Saved) -> dict[str, str]:
        known = self._tokenizer.vocabulary
        return {key: token for key, token in saved.special_tokens.items() if token in known}

    def _find_labels(self) -> dict[str, Any]:
        """Classes that the model names have set the order of the weights, and stay."""
        config = self._model.config

        def labels(saved: _Saved) -> dict[str, Any]:
            names = saved.settings(_CONFIG).get("id2label") or {}
            fits = len(names) == config.num_labels and _are_named(names)
            return {"id2label": names} if fits else {}

        if _are_named(config.id2label or {}) or not (found := self._agreed("setting", labels)):
            return {}
        return found | {"label2id": {name: int(n) for n, name in found["id2label"].items()}}

    def _find_settings(self) -> dict[str, Any]:
        """Those on which the fine-tunes agree against the model, and their longest context."""
        own = self._model.config
        places = (str(file.parent) for each in self._tuned for file in each.files(_CONFIG).values())
        configs = [load_config(place, self._model) for place in places if is_whole_model(place)]
        changes = [portable_differences(each, own) for each in configs if type(each) is type(own)]
        found = {}
        for key, (theirs, ours) in ChainMap(*changes).items():
            values = [each[key][0] if key in each else ours for each in changes]
            if key.endswith(CONTEXT):
                found[key] = max(filter(None, values))
            elif all(value == theirs for value in values):
                found[key] = theirs
        return found

    def _config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A classifier may read the numbers of its special tokens, so it keeps those that ran."""
        theirs = [self._renumbered(each, _CONFIG) for each in self._tuned or [self._own]]
        changes = {"use_cache": theirs[0].get("use_cache", True)}  # The objective switched it off.
        for key in ("pad_token_id", "bos_token_id", "problem_type"):
            given = [each[key] for each in theirs if each.get(key) is not None]
            if given and settings.get(key) is None:
                changes[key] = given[0]
        if self._model.can_generate():
            changes |= _stop_tokens(each.get("eos_token_id") for each in theirs)
        for key, value in self._settings.items():
            *parts, name = key.split(".")
            reduce(lambda outer, part: outer.setdefault(part, {}), parts, settings)[name] = value
        return settings | changes | self._labels

    def _generation(self) -> dict[str, Any]:
        """Those of the first fine-tune that has its own, with the stop tokens of all."""
        tuned = self._tuned or [self._own]
        base, *theirs = (self._renumbered(each, _GENERATION) for each in (self._base, *tuned))
        stops = [
            settings.get("eos_token_id", self._renumbered(each, _CONFIG).get("eos_token_id"))
            for each, settings in zip(tuned, theirs, strict=True)
        ]
        for each in tuned:  # An adapter may say where a turn ends in its tokenizer alone.
            end = self._special_tokens(each).get("eos_token")
            is_new = end and end != self._base.special_tokens.get("eos_token")
            if is_new and not (each.folders and (each.folders[0] / _GENERATION).is_file()):
                stops.append(self._tokenizer.vocabulary[str(end)])
        found = next((each for each in theirs if each and each != base), theirs[0])
        if not found:
            found = self._model.generation_config.to_diff_dict() | {"use_cache": True}
        # With that mark, transformers would make them anew from the model's configuration.
        return {k: v for k, v in found.items() if k != "_from_model_config"} | _stop_tokens(stops)

    def _renumbered(self, saved: _Saved, name: str) -> dict[str, Any]:
        """A file of settings, with its tokens numbered as in the merge."""
        ours = self._tokenizer.vocabulary
        numbers = {number: ours.get(token, number) for token, number in saved.vocabulary.items()}

        def renumbered(value: Any) -> Any:
            if isinstance(value, list):
                return [numbers.get(each, each) for each in value]
            return numbers.get(value, value)

        return {
            key: renumbered(value) if key.endswith("_token_id") else value
            for key, value in saved.settings(name).items()
        }


def _processor_settings(saved: _Saved) -> dict[str, Any]:
    return {name: read_settings(file) for name, file in saved.files(*_PROCESSOR).items()}


def _are_named(labels: Mapping[Any, str]) -> bool:
    return any(name != f"LABEL_{number}" for number, name in labels.items())


def _stop_tokens(each: Iterable[int | list[int] | None]) -> dict[str, Any]:
    """The setting that stops at all of them."""
    given = [stops for stops in each if stops is not None]
    if not given:
        return {}
    listed = (stops if isinstance(stops, list) else [stops] for stops in given)
    union = list(dict.fromkeys(number for stops in listed for number in stops))
    return {"eos_token_id": given[0] if len(union) == 1 else union}


def _write_json(file: Path, settings: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
