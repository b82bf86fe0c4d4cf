"""The recipe of a merge as it is stored, and as a configuration of mergekit."""

from collections.abc import Mapping
from typing import Literal

import yaml
from pydantic import BaseModel


class Derived(BaseModel, frozen=True):
    """An ingredient that is made of checkpoints, and is no weighted sum of them."""

    method: Literal["TIES", "DARE", "RegMean", "REPAIR"]
    members: tuple[int, ...]
    base: int | None = None
    density: float = 1.0
    seed: int = 0

    def __str__(self) -> str:
        return self.method + f" at density {self.density:g}" * (self.density < 1)


# A checkpoint goes by its position, and the base comes last.
Ingredient = int | Derived


class Term(BaseModel):
    """An ingredient, and its coefficient in each layer."""

    ingredient: Ingredient
    coefficients: list[float]


class Input(BaseModel):
    """A checkpoint that the search was given."""

    name: str
    fingerprint: str


class Recipe(BaseModel):
    """All that makes the merge again, but for the tensors that are stored beside it."""

    version: Literal[1] = 1
    inputs: list[Input]
    layers: list[str]
    terms: list[Term]
    dtypes: dict[str, str]
    # Whether it is one checkpoint untouched, which is neither aligned nor folded.
    as_given: bool

    def needed(self) -> list[int]:
        """The inputs that it reads."""
        found: set[int | None] = set()
        for term in self.terms:
            each = term.ingredient
            found |= {each} if isinstance(each, int) else {*each.members, each.base}
        return sorted(index for index in found if index is not None)


def mergekit_configuration(
    recipe: Recipe,
    places: Mapping[int, str],
    layer_of: Mapping[str, str],
    densities: Mapping[int, Mapping[str, float]] | None = None,
) -> str:
    """The YAML that makes the same weights, or "" if mergekit has no method for them.

    `places` says where mergekit finds each input, and `layer_of` has every name of each tensor.
    TIES needs `densities`, for each member and tensor.
    """
    method = _linear(recipe, places, layer_of) or (densities and _ties(recipe, places, densities))
    if not method:
        return ""
    (dtype,) = set(recipe.dtypes.values())
    return yaml.safe_dump(method | {"dtype": "float32", "out_dtype": dtype}, sort_keys=False)


def _by_tensor(values: Mapping[str, float]) -> object:
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    # The first filter that is part of a name wins.
    names = sorted(values, key=len, reverse=True)
    return [{"filter": name, "value": values[name]} for name in names]


def _linear(
    recipe: Recipe, places: Mapping[int, str], layer_of: Mapping[str, str]
) -> dict[str, object]:
    models = []
    for term in recipe.terms:
        if not isinstance(term.ingredient, int):
            return {}
        by_layer = dict(zip(recipe.layers, term.coefficients, strict=True))
        weight = _by_tensor({name: by_layer[layer] for name, layer in layer_of.items()})
        models.append({"model": places[term.ingredient], "parameters": {"weight": weight}})
    return {"merge_method": "linear", "models": models, "parameters": {"normalize": False}}


def _ties(
    recipe: Recipe, places: Mapping[int, str], densities: Mapping[int, Mapping[str, float]]
) -> dict[str, object]:
    """DARE has no counterpart, since mergekit would drop other entries."""
    for term in recipe.terms:
        ties = term.ingredient
        if isinstance(ties, int) or ties.method != "TIES" or ties.base is None:
            continue
        only_base = all(other.ingredient in (ties, ties.base) for other in recipe.terms)
        if only_base and len(set(term.coefficients)) == 1:
            models = [
                {"model": places[index], "parameters": {"density": _by_tensor(densities[index])}}
                for index in ties.members
            ]
            return {
                "merge_method": "ties",
                "base_model": places[ties.base],
                "models": models,
                "parameters": {"weight": 1.0, "normalize": True, "lambda": term.coefficients[0]},
            }
    return {}
