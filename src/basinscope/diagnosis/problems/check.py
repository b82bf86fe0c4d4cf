"""The record of one kind of problem, and the list of all of them."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from basinscope.diagnosis import checks
from basinscope.findings.problems import TriedFix
from basinscope.objective.landscape import Landscape
from basinscope.objective.objective import Objective
from basinscope.training.runs import Run
from basinscope.training.trials import Candidate
from basinscope.weights.points import Point

if TYPE_CHECKING:
    from basinscope.diagnosis.problems.subject import Subject


@dataclass(frozen=True)
class Symptom:
    """What a check saw."""

    where: list[str]  # Names of modules, the most affected first.
    sign: str  # A clause, as after "run.pt has dead units: ".
    detail: str = ""  # Further sentences of evidence.
    fix: str = ""  # If that of the check does not suit it. Such a fix is not tried.
    tried: TriedFix | None = None  # If trying the fix is how the problem was found.


@dataclass(frozen=True)
class FixSetting:
    """What a fix is made from."""

    point: Point
    fit: Landscape  # On the examples that it may be fitted to.
    runs: Sequence[Run]  # A candidate without a run of its own gets the best of these.


@dataclass(frozen=True, kw_only=True, eq=False)
class Check:
    """One kind of problem: how to find it, its words, its fixes, and the cases that test it."""

    kind: str
    rank: int  # Lower ones are reported first: the worst, and a cause before what it leads to.
    phrase: str  # As after the checkpoint's name: "has dead units".
    rule: str  # For the docs: "It is reported when …"
    names: str  # For the docs: which modules `where` holds.
    find: Callable[["Subject"], Symptom | None]
    fix: str
    # Ways to make the fix. Their names say what is changed, and the best one is reported.
    candidates: Callable[[FixSetting, Symptom], Iterable[Candidate]] | None = None
    broken: Callable[[], Objective]
    broken_in: list[str]  # What `where` must be for `broken`.
    healthy: Callable[[], Objective]  # It should look as like `broken` as it can.


@cache
def all_checks() -> list[Check]:
    modules = pkgutil.iter_modules(checks.__path__, f"{checks.__name__}.")
    found = [importlib.import_module(module.name).CHECK for module in modules]
    return sorted(found, key=lambda check: (check.rank, check.kind))
