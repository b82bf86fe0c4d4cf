"""What `compare` concludes and says, from measurements whose truth is known."""

from itertools import combinations

import numpy as np
import pytest
import xarray as xr

from basinscope.findings.checkpoint_sets import set_findings
from basinscope.findings.paths import Relation, relation_findings
from basinscope.findings.sharpness import SharpnessRanking
from basinscope.findings.verdicts import Barrier
from basinscope.linalg.sampling import group_deviations


def measured(groups):
    """The result for a checkpoint whose groups of 16 examples have these curvatures."""
    value, weights = groups.mean(), np.full(len(groups), 1 / len(groups))
    names = ("eigenvalue", "population", "population_low", "population_high")
    variables = {name: ("mode", [value]) for name in names} | {"residual": ("mode", [0.0])}
    variables["deviation"] = "group", group_deviations(groups * weights, weights)
    return xr.Dataset({**variables, "converged": True}, attrs={"examples": 16 * len(groups)})


def ranking(values, generator, groups=16):
    shared = generator.normal(0, 0.5, groups)
    each = {str(i): v + shared + generator.normal(0, 0.4, groups) for i, v in enumerate(values)}
    return SharpnessRanking({name: measured(found) for name, found in each.items()}, {})


@pytest.mark.parametrize("checkpoints", [2, 8])
def test_equals_are_seldom_told_apart_however_many(checkpoints):
    generator = np.random.default_rng(0)
    calls = [ranking([4] * checkpoints, generator).sharper for _ in range(100)]
    assert calls.count("tie") >= 90
    assert ranking([4] * checkpoints + [5], generator).sharper == str(checkpoints)


def test_a_tie_says_how_many_examples_would_settle_it():
    noise = np.tile([0.4, -0.4], 8)
    tie = SharpnessRanking({"a": measured(4.43 + noise), "b": measured(4.31 - noise)}, {})
    se = 0.8 / np.sqrt(15)
    assert tie.sharper == "tie"
    assert tie.examples_to_settle == pytest.approx(256 * (2.8 * se / 0.12) ** 2, rel=0.05)
    assert f"About {tie.examples_to_settle:,} examples" in tie.finding().detail


def test_without_an_interval_nobody_is_sharper():
    results = {name: measured(np.full(4, value)) for name, value in (("a", 1.0), ("b", 9.0))}
    results["b"] = results["b"].drop_vars("deviation").assign_attrs(population_note="One graph.")
    found = SharpnessRanking(results, {})
    assert found.sharper == "tie" and "One graph." in found.finding().detail


def relation(first, second, verdict, losses=(0.1, 0.1)):
    value = {"same": 0, "undecided": 0.02, "different": 1}[verdict]
    line = Barrier(verdict, value, 0.001, value, value, 0.02, True, losses)
    halfway = {"line": np.mean(losses) + value}
    return Relation(first, second, {"line": line}, halfway, (0.01, 0.01), default_threshold=0.02)


def headlines(basins, worse="", across="different"):
    place = {name: index for index, basin in enumerate(basins) for name in basin}
    relations = [
        relation(
            a,
            b,
            across if place[a] != place[b] else "same",
            (0.1 + (a in worse), 0.1 + (b in worse)),
        )
        for a, b in combinations(sorted(place), 2)
    ]
    return " ".join(each.headline for each in set_findings(relations, recomputed=False))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([["abcdefgh"]], "All 8 checkpoints are in the same basin. Averaging them is safe."),
        ([["abcdfgh", "e"]], "e is outside the basin that 7 others share. Leave e out"),
        ([["abcdefgh"], "c"], "share a basin, but c has a clearly higher loss. Leave c out"),
        ([["bcdefgh", "a"], "a"], "7 others share, with a clearly higher loss. Leave a out"),
        ([["abcdfgh", "e"], "", "undecided"], "whether e can join the other 7. Check their"),
        ([["aceg", "bdfh"], "", "undecided"], "can join the other 4. Check their average"),
        ([list("abcdefgh"), "", "undecided"], "shown to be in the same basin as they stand. Check"),
        ([["abcdfgh", "e"], "c", "undecided"], "Leave c out of an average. It is undecided whet"),
        ([["aceg", "bdfh"]], "a, c, e and g. Average only within one basin"),
        ([list("abcdefgh")], "as they stand. Do not average them as they are."),
    ],
)
def test_eight_checkpoints_get_two_lines(arguments, text):
    assert text in headlines(*arguments)


def test_an_average_that_is_worse_than_one_end_is_not_advised():
    _, advice = relation_findings(relation("a", "b", "same", (1.0, 0.1)), recomputed=False)
    assert advice.headline == "Keep b: it is better than their average."
