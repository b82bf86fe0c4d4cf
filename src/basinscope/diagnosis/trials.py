"""Trying other weights on other examples: disjoint parts of the data, and paired gains."""

from basinscope.batches.frozen import count
from basinscope.objective.landscape import Landscape

_LEAST_IN_A_PART = 2  # Batch norm needs two examples, and so does an error.


def disjoint_parts(landscape: Landscape, parts: int, examples: int) -> list[Landscape] | None:
    """The objective on `parts` random sets of up to `examples` each, which share no example.

    Batches that cannot be cut stay whole. None means that there is too little to share out.
    """
    wanted = parts * max(examples, _LEAST_IN_A_PART)
    data = landscape.variant(examples=wanted).data
    if not data.divisible and data.units < parts:
        widest = max(map(count, landscape.data.cut()))
        data = landscape.variant(examples=parts * widest).data
    if data.distinct < parts * (_LEAST_IN_A_PART if data.divisible else 1):
        return None
    return [landscape.with_data(data.take(units)) for units in data.deal(parts, landscape.seed)]
