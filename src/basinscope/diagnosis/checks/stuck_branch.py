"""Residual branches with so many layers near zero that training cannot leave the point."""

from collections.abc import Iterator

from torch import Tensor, nn

from basinscope.basins.stuck import revived, stuck_branches
from basinscope.diagnosis.problems.check import Check, FixSetting, Symptom
from basinscope.diagnosis.problems.specimens import examples, network, task
from basinscope.diagnosis.problems.subject import Subject
from basinscope.findings.points import stuck_names
from basinscope.objective.objective import Objective
from basinscope.training.trials import Candidate


def _find(subject: Subject) -> Symptom | None:
    branches = subject.measure("branches", lambda: stuck_branches(subject.subset, subject.point))
    if not (stuck := stuck_names(branches)):
        return None
    return Symptom(
        stuck,
        f"in {stuck[0]}, three or more layers in a row are near zero",
        f"Both the gradient and the curvature vanish there, in {len(stuck)} of "
        f"{branches.sizes['branch']} branches.",
    )


def _candidates(setting: FixSetting, symptom: Symptom) -> Iterator[Candidate]:
    change = "drawing all but one layer of each stuck branch anew"
    yield Candidate(change, revived(setting.fit, setting.point, symptom.where))


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _with_layers_at_zero(count: int) -> Objective:
    """Only the branch is not linear, and the labels need that."""
    layers = [nn.Linear(16, 16, bias=False) for _ in range(3)]
    for layer in layers[-count:]:
        nn.init.zeros_(layer.weight)
    branch = _Residual(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    inputs, _ = examples()
    labels = (inputs[:, 0].abs() > 0.7).long()
    return task(network(f=nn.Identity(), b=branch, g=nn.Identity()), (inputs, labels))


CHECK = Check(
    kind="stuck branch",
    rank=60,
    phrase="has a stuck residual branch",
    rule="a residual branch is [at a flat point](zero-start.md)",
    names="the branches",
    find=_find,
    fix="Start all but one layer of each branch at the usual scale.",
    candidates=_candidates,
    broken=lambda: _with_layers_at_zero(3),
    broken_in=["b"],
    healthy=lambda: _with_layers_at_zero(1),
)
