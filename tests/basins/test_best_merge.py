"""The search for the best merge, against plain PyTorch and problems with a known answer."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import basinscope as bs
from basinscope.basins.merging import search
from basinscope.basins.merging.regmean import regmean
from basinscope.basins.merging.task_vectors import dare, ties
from basinscope.basins.merging.tasks import task_of
from basinscope.findings.overview import findings_of
from basinscope.objective.landscape import landscape_of
from basinscope.runtime import timing
from tests.basins import networks

EVERYTHING = [np.inf] * 3
UNHURRIED = {"budget": 1e6}


@pytest.fixture(autouse=True)
def short_and_seeded(monkeypatch):
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 3, "layer": 3})
    torch.manual_seed(0)


def examples_of(landscape):
    return [torch.cat(part) for part in zip(*landscape.data.cut(), strict=True)]


def linear(*weights):
    return {"weight": torch.tensor([weights], dtype=torch.float32)}


def regression(*truth, examples=200, **options):
    inputs = torch.randn(examples, len(truth))
    data = inputs, inputs @ linear(*truth)["weight"].T + 0.1 * torch.randn(examples, 1)
    return bs.Objective(nn.Linear(len(truth), 1, bias=False), F.mse_loss, data, **options)


def assert_repeats(best, model, *checkpoints):
    again = bs.apply_recipe(best.result, model, *checkpoints)
    torch.testing.assert_close(again, dict(best), atol=0, rtol=0)


def test_it_learns_the_lowest_point_in_the_span(monkeypatch):
    monkeypatch.undo()
    corners = [linear(1, 0, 0), linear(0, 1, 0), linear(0, 0, 1)]
    best = bs.best_merge(regression(0.8, 0.4, -0.2), *corners, **UNHURRIED)
    assert best["weight"][0].tolist() == pytest.approx([0.8, 0.4, -0.2], abs=0.04)
    assert best.result.verdict == "better" and best.result.chosen.item().startswith("learned")
    assert best.result.coefficient.values[:, 0] == pytest.approx(best["weight"][0], abs=1e-6)


def test_the_greedy_soup_leaves_the_bad_checkpoint_out():
    checkpoints = [linear(1.2, 1), linear(9, -9), linear(0.8, 1)]
    result = bs.best_merge(regression(1, 1), *checkpoints, **UNHURRIED).result
    greedy = result.score[result.method == "greedy soup"]
    assert greedy[0] < 0.02 < 1 < min(greedy[1], result.score.sel(candidate="uniform soup"))


def test_the_best_checkpoint_is_returned_when_nothing_beats_it():
    inputs = torch.randn(40, 2)
    objective = bs.Objective(nn.Linear(2, 1, bias=False), F.mse_loss, (inputs, inputs[:, :1]))
    best = bs.best_merge(objective, linear(3, 1), linear(1, 0), linear(2, -1), **UNHURRIED)
    assert best["weight"].tolist() == [[1, 0]]
    assert (best.result.verdict, best.result.chosen) == ("no better merge", "checkpoint 2")
    assert "the result is checkpoint 2 itself" in findings_of([best.result])[0].headline
    assert_repeats(best, objective.model, linear(1, 0))


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_the_three_parts_share_no_example(held_out, whole):
    numbers = torch.arange(100.0)[:, None]
    more = {"held_out": (numbers + 100, numbers)} if held_out else {}
    objective = bs.Objective(nn.Linear(1, 1), F.mse_loss, (numbers, numbers), batch_size=5, **more)
    landscape = landscape_of(objective)
    if whole:
        landscape = landscape.with_data(landscape.data.whole(), landscape.held_out)
    fit, choose, report, unfitted, unlabelled = (
        examples_of(part)[0].flatten().tolist() for part in task_of(landscape, EVERYTHING)[:5]
    )
    assert sorted(fit + unfitted + report) == list(range(200 if held_out else 100))
    assert [*map(len, (fit, unfitted, report))] == ([100, 50, 50] if held_out else [40, 30, 30])
    assert max(fit) < 100
    # With held-out data, `data` may be what the checkpoints were trained on.
    assert sorted(choose) == sorted(unfitted if held_out else fit + unfitted)
    assert sorted(unlabelled) == sorted(fit if held_out else choose)


def test_learned_coefficients_get_no_credit_for_the_examples_that_they_fitted():
    torch.manual_seed(0)
    objective = bs.Objective(
        nn.Linear(12, 1, bias=False), F.mse_loss, (torch.randn(30, 12), torch.randn(30, 1))
    )
    result = bs.best_merge(
        objective, *({"weight": w[None]} for w in torch.eye(12)), **UNHURRIED
    ).result
    learned = result.method.str.startswith("learned")
    # Twelve coefficients fit twelve examples of pure noise, which helps on no others.
    assert result.score[learned][-1] > result.score[~learned].min()


def test_the_examples_of_the_report_do_not_steer_the_search():
    objective = regression(1, 1)
    inputs, targets = examples_of(landscape_of(objective))
    reported = examples_of(task_of(landscape_of(objective), EVERYTHING).report)[0]
    spoiled = targets + 5 * torch.isin(inputs[:, :1], reported)
    other = bs.Objective(objective.model, F.mse_loss, (inputs, spoiled))
    a, b = (bs.best_merge(f, linear(2, 0), linear(0, 1), **UNHURRIED) for f in (objective, other))
    assert a.result.score.equals(b.result.score)
    assert b.result.test_loss.min() > 20 > a.result.test_loss.max()


def wrong(output, target):
    return (output.argmax(1) != target).float()


@pytest.mark.parametrize("metric", ["loss", "accuracy", "wrong"])
def test_the_gain_has_the_interval_of_a_paired_t_test_made_longer_on_the_skewed_side(metric):
    inputs = torch.randn(300, 2)  # Ninety are reported on, each a group of its own.
    model, data = nn.Linear(2, 2, bias=False), (inputs, (inputs.sum(1) > 0).long())
    objective = bs.Objective(model, F.cross_entropy, data, metrics={"wrong": wrong})
    weights = torch.tensor([[[0, 0], [4.0, 0]], [[0, 0], [0, 4.0]]])
    given = {f"checkpoint {number}": {"weight": w} for number, w in enumerate(weights, 1)}
    maximize = False if metric == "wrong" else None
    best = bs.best_merge(objective, *given.values(), metric=metric, maximize=maximize, **UNHURRIED)
    inputs, labels = examples_of(task_of(landscape_of(objective), EVERYTHING).report)

    def cost(state):
        logits = inputs @ state["weight"].T
        each = F.cross_entropy(logits, labels, reduction="none")
        return (each if metric == "loss" else wrong(logits, labels)).double()

    result = best.result
    falls = (cost(given[result.finalist_name[0].item()]) - cost(best)).numpy()
    low, high = stats.ttest_1samp(falls, 0).confidence_interval()
    assert result.verdict == "better" and stats.skew(falls) > 0
    assert result.gain.item() == pytest.approx(falls.mean(), 1e-4)
    assert -1e-6 < low - result.gain_low < (high - low) / 10
    assert high < result.gain_high < high + (high - low) / 2


def test_every_shared_case_gives_weights_that_load_and_a_recipe_that_repeats(case):
    checkpoints, base = [case.moved(seed) for seed in (1, 2, 3)], case.moved(4, 0.01)
    best = bs.best_merge(case.objective(), *checkpoints, base=base, **UNHURRIED)
    methods = {"TIES", "DARE", "RegMean", "task arithmetic", "last of the run", "learned by layer"}
    assert methods <= set(best.result.method.values)
    assert_repeats(best, case.model, base, *checkpoints[::-1])
    copy.deepcopy(case.model).load_state_dict(best)


def test_checkpoints_behind_a_barrier_are_aligned_and_the_recipe_keeps_only_their_order():
    model, inputs = networks.randomised(networks.mlp()), torch.randn(120, 1, 8, 8)
    objective = bs.Objective(model, F.mse_loss, (inputs, model(inputs).detach()))
    noise = {name: 0.02 * torch.randn_like(value) for name, value in model.state_dict().items()}
    first, second = (copy.deepcopy(model) for _ in "ab")
    for each, sign in ((first, 1), (second, -1)):
        each.load_state_dict({k: v + sign * noise[k] for k, v in model.state_dict().items()})
    second = networks.shuffle_chain(second, 1)
    best = bs.best_merge(objective, first, second, **UNHURRIED)
    assert best.result.aligned.sum() == 1
    assert best.result.test_loss[1] < 0.01 * best.result.test_loss[0]
    stored = best.result.recipe_tensors.values.tobytes()
    assert b"order " in stored and b"tensor " not in stored
    assert_repeats(best, model, first, second)


def test_networks_trained_apart_have_the_statistics_that_were_tested(trained):
    objective, *parents = trained("batchnorm")
    best = bs.best_merge(objective, *parents, **UNHURRIED)
    assert best.result.aligned.sum() == 2
    assert best.result.score.sel(candidate="uniform soup") < 2 * best.result.score[:3].max()
    model = copy.deepcopy(objective.model).eval()
    model.load_state_dict(best)
    inputs, labels = examples_of(task_of(landscape_of(objective), EVERYTHING).report)
    returned = best.result.test_loss.values[best.result.finalist_name == best.result.chosen][0]
    assert F.cross_entropy(model(inputs), labels).item() == pytest.approx(returned, 1e-4)
    assert_repeats(best, model, *parents)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 2, bias=False)
        self.heads = nn.ModuleList(nn.Linear(2, 1, bias=False) for _ in range(2))


def test_each_task_keeps_its_specialist(tmp_path):
    model, objectives, tuned = TwoHeads(), {}, []
    for task in (0, 1):  # Each has two inputs to itself, so one body can serve both exactly.
        state = copy.deepcopy(model.state_dict())
        for name in ("body.weight", f"heads.{task}.weight"):
            state[name] += torch.randn_like(state[name])
        inputs = torch.randn(60, 4) * (torch.arange(4) // 2 == task)
        targets = inputs @ state["body.weight"].T @ state[f"heads.{task}.weight"].T

        def forward(net, batch, task=task):
            return net.heads[task](net.body(batch[0])), batch[1]

        objectives[f"$task {task}"] = bs.Objective(
            model, F.mse_loss, (inputs, targets), forward=forward
        )
        tuned.append(state)
    best = bs.best_merge(objectives, *tuned, base=model, **UNHURRIED)
    result = best.result
    assert result.finalist_name.sel(finalist="specialist").values.tolist() == [
        "checkpoint 1",
        "checkpoint 2",
    ]
    assert result.task_score.sel(candidate="RegMean").max() < 1e-3
    assert result.test_score.sel(finalist="merge").max() < 1e-3 < result.gain_low
    assert float(result.gain) == pytest.approx(float(result.task_gain @ result.loss_weight) / 2)
    assert b"tensor body.weight" in result.recipe_tensors.values.tobytes()
    assert_repeats(best, model, *tuned)
    bs.report(result, tmp_path / "report.html")
    assert "The trade-off between the tasks" in (tmp_path / "report.html").read_text("utf-8")


def test_ties_by_hand():
    vectors = torch.tensor([[4, -1, 0.1, 2], [-3, -5, 0.2, 0.1], [2, 0.3, 0.1, -3]])
    assert ties(vectors, 0.5).tolist() == [3, -5, 0, -3]


def test_dare_keeps_the_expected_mean():
    merged = dare([torch.ones(20_000), 3 * torch.ones(20_000)], 0.25, [0])
    assert set(merged.tolist()) == {0, 2, 6, 8}
    assert float(merged.mean()) == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(3, 3, bias=False), (30, 2, 3)),
        (lambda: nn.Conv1d(2, 3, 2, dilation=2, bias=False), (30, 2, 5)),
        (lambda: nn.Conv2d(2, 3, 2, stride=2, padding=1, bias=False), (30, 2, 3, 4)),
    ],
)
def test_regmean_minimises_the_distance_to_each_parents_outputs(build, shape, monkeypatch):
    monkeypatch.setattr("basinscope.basins.merging.regmean._OFF_DIAGONAL", 1)
    pairs = [(build(), torch.randn(shape).cumsum(axis)) for axis in (1, -1)]
    parents = [
        (landscape_of(bs.Objective(m, F.mse_loss, (x, m(x).detach()))), dict(m.state_dict()))
        for m, x in pairs
    ]
    merged = build()
    start = merged.weight.detach().clone()

    def slope():
        distance = sum(F.mse_loss(merged(x), m(x)) for m, x in pairs)
        return torch.autograd.grad(distance, merged.weight)[0].norm()

    before = slope()
    merged.load_state_dict(regmean(parents, {"weight": start}, {"weight"}))
    assert slope() < 1e-4 * before


@pytest.mark.parametrize("function", [bs.best_merge, bs.merge])
def test_the_precision_of_the_checkpoints_is_kept(function):
    halves = [{"weight": linear(*w)["weight"].bfloat16()} for w in ((1.3, 0.4), (0.6, 1.5))]
    assert function(regression(1, 1), *halves)["weight"].dtype == torch.bfloat16


def test_a_spent_budget_leaves_the_checkpoints_and_their_mean():
    result = bs.best_merge(regression(1, 1), linear(2, 0), linear(0, 2), budget=1e-6).result
    assert result.candidate.values.tolist() == ["checkpoint 1", "checkpoint 2", "uniform soup"]
    assert result.reason.sel(untried="learning by layer") == "no time"
    assert "learning by layer" in findings_of([result])[0].detail


def test_a_search_that_was_cut_short_does_not_say_that_no_merge_is_better():
    best = bs.best_merge(regression(1, 1), linear(1, 1), linear(0, 2), budget=1e-6)
    finding = bs.summary(best).findings[0]
    assert finding.headline.startswith("The budget ran out") and "larger budget" in finding.action


def test_learning_stops_at_its_share_of_the_budget(monkeypatch):
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 10**9, "layer": 10**9})
    ticks = iter(np.arange(0, 1e3, 0.01))
    monkeypatch.setattr(timing, "clock", lambda: next(ticks))
    result = bs.best_merge(regression(1, 1), linear(2, 0), linear(0, 1), budget=3).result
    assert next(ticks) < 3.3
    assert "steps of learning by layer" in result.left_out.item()


def test_a_diverged_checkpoint_is_left_out_and_the_base_is_not_counted_twice(tmp_path):
    states = {"a": linear(2, 0), "b": linear(0, 2), "nan": linear(np.nan, 0), "start": linear(0, 0)}
    for name, state in states.items():
        torch.save(state, tmp_path / f"{name}.pt")
    with pytest.warns(bs.BasinscopeWarning, match=r"Left out nan\.pt"):
        best = bs.best_merge(regression(1, 1), tmp_path, base=tmp_path / "start.pt", **UNHURRIED)
    assert list(json.loads(best.result.attrs["weights"])) == [f"{name}.pt" for name in states]
    assert best["weight"][0].tolist() == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, a, b: bs.best_merge(f, a), "two or more checkpoints and got 1"),
        (lambda f, a, b: bs.best_merge(f, a, 3), "not a int"),
        (lambda f, a, b: bs.best_merge(f, a, linear(np.nan, 0)), "leaves nothing to merge"),
        (lambda f, a, b: bs.best_merge(f, a, b, budget=0), "budget is 0"),
        (lambda f, a, b: bs.best_merge(f, a, b, metric="accuracy"), "gives only 'loss'"),
        (lambda f, a, b: bs.best_merge(f, a, b, metric="f1"), "maximize=True or False"),
        (lambda f, a, b: bs.best_merge({}, a, b), "is empty"),
        (lambda f, a, b: bs.best_merge({"x": f, "y": regression(1)}, a, b), "differ in weight"),
        (lambda f, a, b: bs.best_merge(regression(1, 1, examples=4), a, b), "4 examples are too"),
        (lambda f, a, b: bs.apply_recipe(f.evaluate(), f.model, a, b), "holds no recipe"),
        (
            lambda f, a, b: bs.apply_recipe(bs.best_merge(f, a, b).result, f.model, a, a),
            "needs checkpoint 2",
        ),
        (
            lambda f, a, b: bs.apply_recipe(
                bs.best_merge(f, a, b).result.assign(recipe="{"), f.model
            ),
            "is damaged",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bs.BasinscopeError, match=message):
        call(regression(1, 1), linear(2, 0), linear(0, 2))
