"""A merge as a configuration of mergekit, where that would give the very same weights."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from basinscope.basins.merging.families import family_of
from basinscope.basins.merging.ingredients import Ingredients, layer_name
from basinscope.basins.merging.reading import Reader, hub_place
from basinscope.errors import BasinscopeError
from basinscope.formats.recipes import Derived, Recipe, mergekit_configuration
from basinscope.weights.checkpoints import load_weights
from basinscope.weights.points import Weights

# mergekit merges the tensors in a table of its own for each architecture, and some tables miss
# tensors or ask for absent ones. These agreed with our weights in mergekit 0.1.5.
_CAUSAL = ("Gemma2", "Gemma3", "Llama", "Mistral", "Olmo2", "OPT", "Phi3", "Qwen2", "Qwen3")
_CLASSIFIERS = ("Bert", "DistilBert", "GPT2", "Llama", "Roberta")
_CHECKED = {
    "DistilBertForMaskedLM",
    "GPT2LMHeadModel",
    "RobertaForMaskedLM",
    *(f"{family}ForCausalLM" for family in _CAUSAL),
    *(f"{family}ForSequenceClassification" for family in _CLASSIFIERS),
}
_ADDS_TENSORS = ("attention_bias", "mlp_bias", "add_cross_attention")


def for_mergekit(
    recipe: Recipe,
    stored: Mapping[str, Tensor],
    ingredients: Ingredients,
    reader: Reader,
    checkpoints: Sequence[Weights],
) -> dict[str, str]:
    """The variables of the result: the YAML, or for a pretrained model why there is none."""
    if not hasattr(reader.model, "save_pretrained"):
        return {"mergekit": ""}
    places = {index: hub_place(checkpoints[index]) for index in recipe.needed()}
    obstacle = _obstacle(recipe, stored, ingredients, reader, places)
    if obstacle is None:
        layer_of = {name: layer_name(own) for name, own in reader.first_name.items()}
        method = _family_form(recipe, ingredients, reader, places)
        if configuration := mergekit_configuration(recipe, places, layer_of, method):
            return {"mergekit": configuration}
    return {"mergekit": "", "mergekit_note": obstacle or "mergekit has no method for this merge"}


def _obstacle(
    recipe: Recipe,
    stored: Mapping[str, Tensor],
    ingredients: Ingredients,
    reader: Reader,
    places: Mapping[int, str],
) -> str | None:
    if recipe.as_given:
        return "the result is one of the checkpoints"
    if stored:
        return "the merge was aligned or fitted on data"
    if set(recipe.dtypes.values()) not in ({"float32"}, {"float16"}, {"bfloat16"}):
        return "mergekit writes all tensors in one of float32, float16 and bfloat16"
    if buffers := [name for name in ingredients.moving if name not in ingredients.parameters]:
        return f"{buffers[0]} is no weight, and mergekit would treat it otherwise"
    if len(set(places.values()) - {""}) < len(places):
        return "mergekit needs a folder with a whole model for each checkpoint"
    for index, place in places.items():
        label = recipe.inputs[index].name
        config = json.loads(Path(place, "config.json").read_bytes())
        if (kind := type(reader.model).__name__) not in _CHECKED:
            return f"mergekit is not known to merge all the tensors of a {kind}"
        if config.get("architectures") != [kind]:
            return f"{label} was not saved as a {kind}"
        if setting := next(filter(config.get, _ADDS_TENSORS), None):
            return f"mergekit would drop the tensors that {setting} adds"
        if name := _read_otherwise(place, index, ingredients, reader):
            return f"{label} does not store {name} as it was merged"
    return None


def _read_otherwise(place: str, index: int, ingredients: Ingredients, reader: Reader) -> str | None:
    """A tensor that we renamed, resized or renumbered. mergekit takes the files as they are."""
    try:
        saved = load_weights(Path(place))
    except BasinscopeError:
        saved = {}
    same = {
        own
        for name, own in reader.first_name.items()
        if name in saved and saved[name].to(merged := ingredients.tensor(index, own)).equal(merged)
    }
    return next((name for name in reader.names if name not in same), None)


def _family_form(
    recipe: Recipe, ingredients: Ingredients, reader: Reader, places: Mapping[int, str]
) -> dict[str, object] | None:
    """For a recipe of one derived ingredient and its base, at one scale in all layers."""
    for term in recipe.terms:
        derived, scales = term.ingredient, set(term.coefficients)
        if isinstance(derived, Derived) and (form := family_of(derived).mergekit):
            only_base = all(other.ingredient in (derived, derived.base) for other in recipe.terms)
            if only_base and len(scales) == 1:
                return form(ingredients, derived, scales.pop(), places, reader.first_name)
    return None
