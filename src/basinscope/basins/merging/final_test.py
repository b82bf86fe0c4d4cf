"""The best merge against the best checkpoint, on examples that the search never saw."""

from typing import Any

import xarray as xr

from basinscope.basins.merging.reading import Reader
from basinscope.basins.merging.search import SINGLE, Candidate, Search, best_of
from basinscope.basins.merging.tasks import Metric, with_cost
from basinscope.linalg.sampling import Estimate
from basinscope.objective.gains import Paired, mean_gain
from basinscope.objective.measurement import Measurement


def final_test(search: Search, reader: Reader) -> tuple[Candidate, xr.Dataset]:
    """The candidate to return, and the evidence."""
    metric, reports = search.metric, [task.report for task in search.tasks]
    single = min(search.singles.values(), key=lambda candidate: candidate.rank)
    merge = best_of([each for each in search.candidates if each.method != SINGLE])
    specialists = [search.singles[index] for index in search.specialists()]

    def tested(candidate: Candidate) -> list[tuple[Measurement, Measurement]]:
        point = search.point(candidate.mixture, candidate.fresh)
        # In the precision in which it is returned. That also rounds an adapter that was folded.
        if search.base is None or candidate is not search.singles.get(search.base):
            point = reader.fitted(reader.state_dict(point, reader.dtypes), "The merge")
        return [with_cost(report, point, metric) for report in reports]

    before, after = tested(single), tested(merge)
    found = [[measurement for measurement, _ in side] for side in (before, after)]
    pairs = [
        Paired(old, new, report.data)
        for (_, old), (_, new), report in zip(before, after, reports, strict=True)
    ]
    found.append(
        [
            own if each is single else report.measure(search.point(each.mixture, each.fresh))[""]
            for each, report, own in zip(specialists, reports, found[0], strict=True)
        ]
    )
    gain = mean_gain(pairs, search.score_weights.tolist())
    wins = _wins(gain, was_chosen=merge.rank < single.rank)
    verdict = "better" if gain.low > 0 else "undecided" if wins else "no better merge"
    winner, finalists = merge if wins else single, [[c] * len(reports) for c in (single, merge)]
    by_task = [pair.gain.variables("task_gain") for pair in pairs]
    evidence = _finalists(metric, [*finalists, specialists], found).assign(
        {"chosen": winner.name, "verdict": verdict, "loss_weight": ("task", search.loss_weights)}
        | gain.variables("gain")
        | {name: ("task", [each[name] for each in by_task]) for name in by_task[0]}
    )
    return winner, evidence


def _wins(gain: Estimate, was_chosen: bool) -> bool:
    """Beyond noise in the test, or else ahead both there and on the examples for choosing."""
    return gain.low > 0 or (gain.value > 0 and was_chosen)


def _finalists(
    metric: Metric, finalists: list[list[Candidate]], found: list[list[Measurement]]
) -> xr.Dataset:
    tables: dict[str, Any] = {
        "finalist_name": [[each.name for each in row] for row in finalists],
        "test_score": [metric.of(row) for row in found],
    }
    for name in ("loss", "accuracy"):
        if all(name in each.scalars for row in found for each in row):
            tables[f"test_{name}"] = [[each.scalars[name] for each in row] for row in found]
    return xr.Dataset(
        {name: (("finalist", "task"), table) for name, table in tables.items()},
        {"finalist": ["checkpoint", "merge", "specialist"]},
    )
