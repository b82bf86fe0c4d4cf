"""The recipe of a merge as it is stored, and as a configuration of mergekit."""

from collections.abc import Mapping
from typing import Literal

import yaml
from pydantic import BaseModel


class Derived(BaseModel, frozen=True):
    """An ingredient that is made of checkpoints, and is no weighted sum of them."""

    method: str  # What its family `derives`.
    members: tuple[int, ...]
    base: int | None = None
    density: float = 1.0
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.method} at density {self.density:g}" if self.density < 1 else self.method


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
    method: dict[str, object] | None = None,
) -> str:
    """The YAML that makes the same weights, or "" if mergekit has no method for them.

    `places` says where mergekit finds each input, and `layer_of` has every name of each tensor.
    All but a weighted sum need the `method` that their family gives.
    """
    method = method or _linear(recipe, places, layer_of)
    if not method:
        return ""
    (dtype,) = set(recipe.dtypes.values())
    return yaml.safe_dump(method | {"dtype": "float32", "out_dtype": dtype}, sort_keys=False)


def by_tensor(values: Mapping[str, float]) -> object:
    """A parameter of mergekit that has a value for each tensor."""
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
        weight = by_tensor({name: by_layer[layer] for name, layer in layer_of.items()})
        models.append({"model": places[term.ingredient], "parameters": {"weight": weight}})
    return {"merge_method": "linear", "models": models, "parameters": {"normalize": False}}
