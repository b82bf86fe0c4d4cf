"""Where a merge goes: a checkpoint with its recipe and report beside it, or a folder of all."""

import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from basinscope.cli.outputs import require_writable
from basinscope.errors import BasinscopeError, brief
from basinscope.formats import atomic, marks
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.ownership import (
    OTHER_OUTPUT,
    is_vacant,
    require_no_input,
    require_replaceable,
)
from basinscope.formats.results import save
from basinscope.weights.files import SUFFIXES

# In the order in which they are put in place, after the weights.
_RECIPE, _MERGEKIT, _REPORT = "merge.nc", "mergekit.yml", "report.html"
_LABELS = {_RECIPE: "Recipe", _MERGEKIT: "For mergekit", _REPORT: "Report"}
# The attribute in which a recipe names the maker of the weights that it was written with.
_WRITTEN_WITH = "written_with"
_WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)")
# What `from_pretrained` would read of an earlier model, besides its weights.
_SETTINGS = re.compile(
    r"((adapter_|generation_|tokenizer_|\w*processor_)?config|tokenizer|vocab|added_tokens"
    r"|special_tokens_map|chat_template|\w+\.\w+\.index)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece[\w.]*)\.model|chat_template\.jinja|\w+\.spm"
)

SaveFolder = Callable[[Mapping[str, Any], Path], None]


@dataclass
class MergeOutput(ABC):
    """`maker` stands for the command and its inputs: a rerun has the same one."""

    out: Path
    maker: str
    inputs: list[Path]
    overwrite: bool

    @abstractmethod
    def check(self) -> None:
        """Refuse if writing would lose anything."""

    @abstractmethod
    def write(self, state: Mapping[str, Any], search: xr.Dataset | None) -> dict[str, Path]:
        """Write the weights, and the files of the search that found them. Returns those."""

    @contextmanager
    def stored_search(self) -> Iterator[Path]:
        """The `out` of the search. It is a draft, which goes once the merge is written."""
        target = atomic.real_path(self.out)
        file = _place_for(target) / f"{atomic.DRAFT_PREFIX}{target.name}.search.nc"
        yield file
        file.unlink(missing_ok=True)
        shutil.rmtree(file.with_name(f"{file.name}.resume"), ignore_errors=True)

    def _write_search(self, search: xr.Dataset, files: Mapping[str, Path]) -> None:
        from basinscope.reporting.page import report

        save(search.assign_attrs({_WRITTEN_WITH: self.maker}), files[_RECIPE])
        if _MERGEKIT in files:
            atomic.write_text(search["mergekit"].item(), files[_MERGEKIT])
        report(search, files[_REPORT], title="The best merge")


def _place_for(target: Path) -> Path:
    """For drafts. A folder that exists may be a mount point, into which nothing can be renamed."""
    return target if target.is_dir() else target.parent


def _names_for(search: xr.Dataset | None) -> list[str]:
    if search is None:
        return []
    return [name for name in _LABELS if name != _MERGEKIT or search["mergekit"].item()]


@dataclass
class MergeFile(MergeOutput):
    """NAME.pt, with NAME.merge.nc, NAME.mergekit.yml and NAME.report.html."""

    searches: bool
    replayed: Path | None

    def __post_init__(self) -> None:
        self._beside = {name: self.out.with_name(f"{self.out.stem}.{name}") for name in _LABELS}
        recipe = self._beside[_RECIPE]
        if self.replayed and atomic.real_path(self.replayed) == atomic.real_path(recipe):
            # These are the weights that the files beside them describe.
            self.maker, self._beside = self._recipes_maker() or self.maker, {}
        elif not (self.searches or recipe.exists()):
            self._beside = {}

    def check(self) -> None:
        require_writable(self.out, folder=False)
        require_replaceable(self.out, self.maker, overwrite=self.overwrite, inputs=self.inputs)
        self._require_outside_checkpoints()
        if not self._beside:
            return
        for file in self._beside.values():
            require_writable(file, folder=False)
            require_no_input(file, self.inputs)
        self._require_no_namesake()
        is_own = self._recipes_maker() == self.maker
        for file in self._beside.values():
            require_replaceable(file, lambda _: is_own, overwrite=self.overwrite)
        require_replaceable(self._beside[_REPORT], marks.REPORT, overwrite=self.overwrite)

    def write(self, state: Mapping[str, Any], search: xr.Dataset | None) -> dict[str, Path]:
        files = {name: self._beside[name] for name in _names_for(search)}
        earlier = [atomic.real_path(f) if n in files else f for n, f in self._beside.items()]
        with atomic.replacing_together([self.out, *files.values()], earlier) as (weights, *drafts):
            save_weights(state, weights, self.maker)
            if search is not None:
                self._write_search(search, dict(zip(files, drafts, strict=True)))
            self.check()  # Training may have saved there in the meantime.
        return {_LABELS[name]: file for name, file in files.items()}

    def _recipes_maker(self) -> str | None:
        """Once the recipe has been deleted, the weights speak for the files beside them."""
        recipe = self._beside[_RECIPE]
        if not recipe.exists():
            return marks.maker_of(self.out)
        return marks.result_attributes(recipe).get(_WRITTEN_WITH)

    def _require_no_namesake(self) -> None:
        """best.pt and best.safetensors share one recipe, which must stay true of both."""
        recipe, maker = self._beside[_RECIPE], self._recipes_maker()
        if maker == self.maker or not recipe.exists() or (maker is None and self.out.exists()):
            return
        for other in map(self.out.with_suffix, SUFFIXES):
            if other != self.out and other.is_file() and marks.maker_of(other) == maker:
                raise BasinscopeError(
                    f"{recipe} is the recipe of {other}, and would pass for that of {self.out}. "
                    "Choose an output that differs in more than its suffix."
                )

    def _require_outside_checkpoints(self) -> None:
        """A folder's weights are found by name, so a new file could be read in their place."""
        target = atomic.real_path(self.out)
        has_usual_name = any(_WEIGHTS.fullmatch(file.name) for file in target.parent.glob("*"))
        if has_usual_name and not _WEIGHTS.fullmatch(target.name):
            return
        for given in self.inputs:
            if atomic.real_path(given) == target.parent:
                raise BasinscopeError(
                    f"--out is {self.out}, inside the checkpoint {given}, where it would be read "
                    "as its weights. Choose an output outside that folder."
                )


@dataclass
class MergeFolder(MergeOutput):
    """A folder for `from_pretrained`. Files in it that belong to no model are left alone."""

    save: SaveFolder

    def check(self) -> None:
        require_writable(self.out, folder=True)
        require_no_input(self.out, self.inputs)
        if not (self.overwrite or is_vacant(self.out) or self._is_own()):
            raise BasinscopeError(
                f"--out is {self.out}, a folder that is not empty. {OTHER_OUTPUT}"
            )

    def write(self, state: Mapping[str, Any], search: xr.Dataset | None) -> dict[str, Path]:
        target, names = atomic.real_path(self.out), _names_for(search)
        place = _place_for(target)
        with atomic.reporting_failure(self.out):
            place.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=atomic.DRAFT_PREFIX, dir=place) as temporary:
                (draft := Path(temporary, "model")).mkdir()
                self._save(state, draft)
                if search is not None:
                    self._write_search(search, {name: draft / name for name in names})
                marks.mark_folder(draft, self.maker)
                self.check()  # Training may have saved there in the meantime.
                _move_into(draft, target)
        return {_LABELS[name]: self.out / name for name in names}

    def _save(self, state: Mapping[str, Any], draft: Path) -> None:
        from safetensors import SafetensorError

        try:
            self.save(state, draft)
        except SafetensorError as error:  # As which a full disk reaches us.
            raise OSError(brief(error)) from error

    def _is_own(self) -> bool:
        marked = set(marks.marked_files(self.out))
        return marks.maker_of(self.out) == self.maker and marked >= set(_model_files(self.out))


def _model_files(folder: Path) -> list[Path]:
    """All that describes the model in a folder, whoever saved it."""
    named = [
        file
        for file in folder.iterdir()
        if _WEIGHTS.fullmatch(file.name) or _SETTINGS.fullmatch(file.name) or file.name in _LABELS
    ]
    found = {*named, *folder.glob("additional_chat_templates/*"), *marks.marked_files(folder)}
    return [file for file in found if not file.is_dir()]


def _move_into(draft: Path, target: Path) -> None:
    if not target.exists():
        atomic.put_in_place(draft, target)
        return
    files = sorted((file for file in draft.rglob("*") if file.is_file()), key=_turn)
    drafts = {target / file.relative_to(draft): file for file in files}
    for file in drafts:
        file.parent.mkdir(parents=True, exist_ok=True)
    atomic.put_together(drafts, sorted({*_model_files(target), *drafts}, key=_turn))


def _turn(file: Path) -> int:
    """The folder loads only once it is whole: the weights follow their settings, the index last."""
    if file.name == marks.MANIFEST:
        return 0
    if file.name in _LABELS:
        return 4 + list(_LABELS).index(file.name)
    if file.name.endswith(".index.json"):
        return 3
    return 2 if _WEIGHTS.fullmatch(file.name) else 1
