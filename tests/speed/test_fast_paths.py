import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.graph import rewriting
from basinscope.objective.landscape import landscape_of
from basinscope.slices.evaluation import replays, strategies
from basinscope.slices.evaluation.point_evaluator import PointEvaluator
from basinscope.slices.evaluation.programs import FOLDED, FROZEN, LINEAR
from basinscope.slices.evaluation.replays import Replay
from basinscope.slices.subspaces import Subspace
from tests.cases import CASES
from tests.oracles import mixed, plain_loss
from tests.speed.conftest import ROWS, plane_of, walk


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(PointEvaluator, "_plain", lambda *_: pytest.fail("took the plain path"))


def assert_same(found, expected):
    for point, plain in zip(found, expected, strict=True):
        assert point == pytest.approx(plain, rel=2e-5, nan_ok=True)


@pytest.mark.parametrize("together", [1, 4])
def test_every_case_matches_the_float64_loop(case, together, force, no_fallback):
    if together > 1 and any(isinstance(m, nn.LSTM) for m in case.model.modules()):
        together = 1  # PyTorch cannot vectorise it.
    force(together=together)
    objective, states = case.objective(), [case.moved(seed) for seed in range(3)]
    rows = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    found, used = walk(
        objective, Subspace.through([*map(landscape_of(objective).point, states)]), rows
    )
    assert "traced" in used
    expected = [plain_loss(case, mixed(states, row)) for row in rows]
    assert [point["loss"] for point in found] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mode", ["keep", "recompute", "batch"])
def test_batch_norm_is_folded_unless_it_reads_the_batch(mode, force):
    force()
    objective = CASES["batchnorm_cnn"]().objective(batchnorm=mode)
    found, used = walk(objective, plane_of(objective))
    assert LINEAR in used
    assert (FOLDED in used) == (mode != "batch")
    assert_same(found, walk(objective, plane_of(objective), expected=1)[0])


@pytest.mark.parametrize("room", [0, 300, 2**20])
def test_a_frozen_trunk_is_cached_within_the_budget(room, force, monkeypatch):
    force()
    monkeypatch.setattr(replays, "CACHE_BYTES", room)
    objective = CASES["frozen_and_unused"]().objective(batch_size=8)
    found, used = walk(objective, plane_of(objective))
    assert FROZEN in used
    assert (LINEAR in used) == (room > 300)
    assert_same(found, walk(objective, plane_of(objective), expected=1)[0])
    landscape = landscape_of(objective)
    landscape.settle(landscape.point())
    replay = Replay(landscape, plane_of(objective))
    replay.fill_cache()
    assert room / 2000 <= replay.cached_bytes <= room


@pytest.mark.parametrize("together", [1, 4])
def test_held_out_data_and_metrics_reach_the_result(together, force):
    case = CASES["short_last_batch"]()
    options = {
        "held_out": (case.inputs[:7] + 1, case.targets[:7]),
        "metrics": {"size": lambda output, _: output.square().mean()},
    }
    plain = bs.surface(case.objective(**options), points=5)
    force(together=together)
    fast = bs.surface(case.objective(**options), points=5)
    assert "shortcuts" not in json.loads(plain.evaluator)
    assert LINEAR in json.loads(fast.evaluator)["shortcuts"]
    for name in ("loss", "loss_se", "accuracy", "size", "held_out_loss", "held_out_size"):
        np.testing.assert_allclose(fast[name], plain[name], rtol=2e-5)


@pytest.mark.parametrize("together", [1, 16])
def test_a_value_does_not_depend_on_the_other_rows(together, force):
    force(together=together)
    objective = CASES["mlp"]().objective()
    whole, _ = walk(objective, plane_of(objective))
    assert walk(objective, plane_of(objective), ROWS[3:])[0] == whole[3:]


@pytest.mark.parametrize("together", [1, 4])
@pytest.mark.parametrize("loss", [F.mse_loss, F.binary_cross_entropy])
def test_diverged_points_are_as_the_plain_path_gives_them(loss, together, force):
    force(together=together)
    torch.manual_seed(0)
    last = nn.Identity() if loss is F.mse_loss else nn.Sigmoid()
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), last)
    objective = bs.Objective(model, loss, (torch.randn(16, 4), torch.rand(16, 2)))
    rows = np.array([[1, 0.1, 0], [1, 1e12, 0], [1, 1e30, -1e30], [1, 0, 0.2]])
    found, used = walk(objective, plane_of(objective), rows)
    assert used
    assert not np.isfinite(found[2]["loss"])
    assert_same(found, walk(objective, plane_of(objective), rows, expected=1)[0])


class Odd(nn.Module):
    def __init__(self, trick):
        super().__init__()
        self.first, self.last, self.trick = nn.Linear(5, 6), nn.Linear(6, 3), trick

    def forward(self, x):
        return self.last(self.trick(self.first(x), x))


def _write_through_view(hidden, _):
    hidden[:, :2].mul_(3)
    return hidden


def _in_place_with_a_later_reader(hidden, _):
    before = hidden * 2
    return hidden.relu_() + before + hidden


_CONSTANT = torch.ones(6)


class OwnError(Exception):
    pass


def _refusing_inference(hidden, _):
    if torch.is_inference_mode_enabled():
        raise OwnError("not here")
    return hidden


UNTRACEABLE = {
    "branch on weights": lambda h, _: h if h.abs().max() < 50 else -h,
    "branch on data": lambda h, x: h * (2 if (x[:, 0] > 90).any() else 1),
    "numpy": lambda h, _: torch.from_numpy(np.tanh(h.detach().numpy())),
    "list": lambda h, x: h * torch.tensor(x[:, :1].tolist()),
    "random": lambda h, _: h + 1e-9 * torch.randn_like(h),
    "view": _write_through_view,
    "own error": _refusing_inference,
    "write to a constant": lambda h, _: h + _CONSTANT.mul_(1),
}
REASONS = {
    "branch on weights": "Python reads a value that depends on the weights",
    "branch on data": "a value that Python reads has changed",
    "numpy": "it calls numpy",
    "list": "it calls tolist",
    "random": "it draws random numbers",
    "view": "it writes through a view",
    "own error": "the model raised OwnError: not here",
    "write to a constant": "aten.mul_.Tensor writes where a replay could not",
}


def odd_objective(trick):
    torch.manual_seed(0)
    inputs = torch.randn(24, 5)
    inputs[12, 0] = 100  # In neither the batch that is traced nor the one that is checked.
    return bs.Objective(Odd(trick), F.cross_entropy, (inputs, torch.arange(24) % 3), batch_size=8)


@pytest.mark.filterwarnings("ignore:The result depends on how")
@pytest.mark.parametrize("trick", UNTRACEABLE)
def test_code_that_a_replay_would_get_wrong_runs_plainly(trick, force, log):
    force()
    objective = odd_objective(UNTRACEABLE[trick])
    found, used = walk(objective, plane_of(objective))
    assert not used
    assert REASONS[trick] in log.text
    assert found == walk(objective, plane_of(objective), expected=1)[0]


def test_writes_in_place_are_replayed(force, no_fallback, monkeypatch):
    force()
    objective = odd_objective(_in_place_with_a_later_reader)
    found, _ = walk(objective, plane_of(objective))
    plane = plane_of(objective)
    assert_same(found, [landscape_of(objective).measure(plane.at(row))[""].scalars for row in ROWS])


def test_a_wrong_rewrite_is_caught_by_the_check(force, monkeypatch):
    force()
    monkeypatch.setattr("basinscope.graph.rewriting._shifted", lambda bias, *_: bias)
    objective = CASES["batchnorm_cnn"]().objective()
    assert walk(objective, plane_of(objective))[1] == []


def test_a_point_that_the_replay_fails_on_is_logged_and_measured_plainly(force, monkeypatch, log):
    force(together=4)
    objective = CASES["mlp"]().objective()
    expected = walk(objective, plane_of(objective), expected=1)[0]
    monkeypatch.setattr(Replay, "measure", Mock(side_effect=RuntimeError("no kernel")))
    assert walk(objective, plane_of(objective))[0] == expected
    assert "Gave up replaying the trace at a point: RuntimeError: no kernel" in log.text
    monkeypatch.setattr(Replay, "measure", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        walk(objective, plane_of(objective))


def test_a_model_that_cannot_be_vectorised_says_so_and_is_still_traced(monkeypatch, log):
    monkeypatch.setattr(strategies, "timed", lambda *_: 5e-3)
    objective = CASES["lstm"]().objective()
    assert walk(objective, plane_of(objective))[1][0] == "traced"
    assert "Gave up measuring several points at once: RuntimeError" in log.text


def test_short_jobs_are_not_traced(monkeypatch):
    monkeypatch.setattr(strategies, "Replay", lambda *_: pytest.fail("traced"))
    monkeypatch.setattr(strategies, "timed", lambda *_: 1e-3)
    assert "shortcuts" not in json.loads(bs.surface(CASES["mlp"]().objective(), points=9).evaluator)


def test_the_choice_is_made_once_and_repeated_elsewhere(monkeypatch):
    monkeypatch.setattr(strategies, "timed", lambda *_: 5e-3)
    first, second = (landscape_of(CASES["regression"]().objective()) for _ in range(2))
    found, used = walk(first, plane_of(first))
    assert "64 points at once" in used
    second.choices.made.update(json.loads(json.dumps(first.choices.made)))
    monkeypatch.setattr(strategies, "choose", lambda *_: pytest.fail("chose again"))
    assert walk(second, plane_of(second)) == (found, used)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_residual_network_gives_the_plain_values(channels_last, force):
    force(growth=2)
    torch.manual_seed(0)
    data = torch.randn(72, 3, 4, 4), torch.arange(72) % 3
    objective = bs.Objective(bs.models.resnet(8, width=0.5), F.cross_entropy, data)
    landscape_of(objective).choices.revise("channels last", channels_last)
    found, used = walk(objective, plane_of(objective))
    assert FOLDED in used
    assert_same(found, walk(objective, plane_of(objective), expected=1)[0])


def test_a_narrow_layer_on_many_rows_is_turned(force, no_fallback, monkeypatch):
    force()
    turned, shapes = rewriting._turned_linear, []

    def watched(x, weight, bias=None):
        shapes.append(tuple(weight.shape))
        return turned(x, weight, bias)

    monkeypatch.setattr(rewriting, "_turned_linear", watched)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 3))
    data = torch.randn(2048, 5), torch.arange(2048) % 3
    objective = bs.Objective(model, F.cross_entropy, data, batch_size=2048)
    plane = plane_of(objective)
    found, _ = walk(objective, plane)
    assert set(shapes) == {(3, 64)}
    assert_same(found, [landscape_of(objective).measure(plane.at(row))[""].scalars for row in ROWS])


def test_batches_are_cut_to_make_room_for_a_group(monkeypatch, no_fallback):
    monkeypatch.setattr(strategies, "timed", lambda *_: 5e-3)
    objective = landscape_of(CASES["mlp"]().objective())
    plane = plane_of(objective)
    objective.settle(plane.base)
    growth = strategies._growth(objective, Replay(objective, plane))
    monkeypatch.setattr(strategies, "_GROUP_BYTES", 8 * Replay(objective, plane, growth).widest)
    found, used = walk(objective, plane)
    [chosen] = [
        made
        for key, made in landscape_of(objective).choices.made.items()
        if key.startswith("strategy")
    ]
    assert "16 points at once" in used and chosen["growth"] == growth / 2
    assert_same(found, [landscape_of(objective).measure(plane.at(row))[""].scalars for row in ROWS])
