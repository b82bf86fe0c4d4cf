"""The checkpoints of one search: read into its ingredients, and named in its recipe."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import xarray as xr

from basinscope.basins.merging.adapters import folded
from basinscope.basins.merging.ingredients import Ingredients
from basinscope.basins.merging.mergekit import for_mergekit
from basinscope.basins.merging.reading import Reader
from basinscope.basins.merging.recipes import beyond_formula, packed
from basinscope.basins.merging.search import SINGLE, ScoredMerge, Search
from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError
from basinscope.formats.recipes import Input, Recipe, Term
from basinscope.objective.landscape import Landscape
from basinscope.runtime.progress import track
from basinscope.slices.mixtures import require_mixable
from basinscope.weights.points import Point, Weights, distinct_names, is_finite


class Checkpoints(Mapping[str, Point]):
    """The finite ones by name. The first `count` set the precision, and one more is the base."""

    def __init__(
        self,
        given: list[Weights],
        count: int,
        reader: Reader,
        ingredients: Ingredients,
        landscape: Landscape,
    ) -> None:
        self._given, self._reader, self.ingredients = given, reader, ingredients
        self._landscape = landscape
        numbered = [f"checkpoint {n + 1}" for n in range(count)] if count > 1 else ["fine-tune"]
        names = distinct_names(given, [*numbered, "base"])
        self.inputs: list[Input] = []
        self.usable: list[int] = []
        for index in track(range(len(given)), "Reading"):
            point = reader.read(given[index], note=index < count)
            self.inputs.append(Input(name=names[index], fingerprint=fingerprint(point.values())))
            if all(is_finite(point[name]) for name in reader.parameters):
                ingredients.add(index, folded(reader.completed(point, landscape), reader.model))
                self.usable.append(index)
        if not self.usable:
            raise BasinscopeError(
                "Every checkpoint holds NaN or infinity. Use some from before training diverged."
            )
        self.base = count if count in self.usable else None
        self._places = {names[index]: index for index in self.usable}

    def __getitem__(self, name: str) -> Point:
        return self.ingredients.point(self._places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def require_two(self, finite: Collection[int]) -> str:
        """Returns the names of those that are not among `finite`."""
        broken = ", ".join(each.name for i, each in enumerate(self.inputs) if i not in finite)
        if len(finite) < 2:
            raise BasinscopeError(
                f"The weights or the score of {broken} are not finite, which leaves nothing to "
                "merge. Use checkpoints from before training diverged, and check the data for NaN."
            )
        return broken

    def between(self, landscape: Landscape) -> Landscape:
        """As `between` of slices, but one at a time. Two fine-tunes show best what was frozen."""
        landscape.unsaved |= self._reader.unsaved
        first, *others = self
        for other in others:
            require_mixable(landscape, {name: self[name] for name in (first, other)})
        tuned = [index for index in self.usable if index != self.base]
        shown = tuned if len(tuned) > 1 else self.usable
        return landscape.with_frozen_norms(map(self.ingredients.point, shown))

    def with_recipe(self, search: Search, winner: ScoredMerge) -> tuple[Point, xr.Dataset]:
        """The weights of `winner`, and the variables from which they can be made again."""
        given, reader, ingredients = self._given, self._reader, self.ingredients
        point = search.point(winner.mixture, winner.fresh)
        if winner.method == SINGLE and not winner.fresh:
            reader.dtypes.clear()  # It goes back exactly as it came.
            index = next(i for i, single in search.singles.items() if single is winner)
            point = reader.completed(reader.read(given[index], note=True), self._landscape)
        recipe = Recipe(
            inputs=self.inputs,
            layers=ingredients.layers,
            terms=[Term(ingredient=k, coefficients=c.tolist()) for k, c in winner.mixture.items()],
            dtypes={name: str(kind).removeprefix("torch.") for name, kind in reader.dtypes.items()},
            as_given=winner.method == SINGLE,
        )

        def aligned(index: int) -> Point | None:
            return ingredients.point(index) if index in search.aligned else None

        tensors = beyond_formula(recipe, reader, given, aligned, point)
        variables = {
            **for_mergekit(recipe, tensors, ingredients, reader, given),
            "aligned": ("checkpoint", np.isin(range(len(given)), search.aligned)),
            "recipe": recipe.model_dump_json(),
            "recipe_tensors": ("byte", packed(tensors)),
        }
        return point, xr.Dataset(variables, {"checkpoint": [each.name for each in self.inputs]})
