"""What has no average is refused, and what training left alone stays as it was."""

import copy
from functools import partial
from itertools import permutations

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils import prune

import basinscope as bs
from basinscope.basins.merging import search
from basinscope.formats.checkpoints import save_weights

_RANDOM = torch.Generator().manual_seed(0)
X = 3 * torch.randn(96, 6, generator=_RANDOM) + 1
Y = (X @ torch.randn(6, 3, generator=_RANDOM)).argmax(1)


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 2, "layer": 2})
    torch.manual_seed(0)


def objective_of(model, **options):
    return bs.Objective(model, cross_entropy, (X, Y), **options)


def mean(*states):
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


class Coded(nn.Module):
    def __init__(self, dtype=torch.int8):
        super().__init__()
        weight = torch.randn(3, 6)
        self.register_buffer("scale", weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("table", (weight / self.scale).to(dtype))
        self.bias = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return linear(x, self.table.to(x.dtype) * self.scale, self.bias)


class Routed(nn.Linear):
    """Its table has the name of a harmless counter, and its counter is written in every pass."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("num_batches_tracked", torch.randperm(6))
        self.register_buffer("calls", torch.randint(1000, ()))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x[:, self.num_batches_tracked])


def pruned():
    return prune.random_unstructured(nn.Linear(6, 3), "weight", 0.5)


def packed():
    layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    return torch.ao.quantization.quantize_dynamic(layers, {"0"})


MIXING = {
    "merge": bs.merge,
    "best_merge": bs.best_merge,
    "compare": bs.compare,
    "plane": bs.plane,
    "trajectory": lambda f, *models: bs.trajectory(f, models),
    **{
        call.__name__: lambda f, a, b, _, call=call: call(f, a, b)
        for call in (bs.line, bs.profile, bs.repaired_line, bs.connect, bs.train_curve)
    },
}


@pytest.mark.filterwarnings("ignore:.*(torch.ao|quantiz)")
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (Coded, "table"),
        (partial(Coded, torch.float8_e4m3fn), "table"),
        (Routed, "num_batches_tracked"),
        (pruned, "weight_mask"),
        (packed, r"0\._packed_params"),
    ],
)
def test_what_has_no_average_is_refused_by_name(build, name):
    models = [build() for _ in range(3)]
    objective = objective_of(models[0])
    for call in MIXING.values():
        for given in (models, [model.state_dict() for model in models]):
            with pytest.raises(bs.BasinscopeError, match=f"^{name}"):
                call(objective, *given)


@pytest.mark.filterwarnings("ignore:.*(torch.ao|quantiz|worse than)")
@pytest.mark.parametrize("build", [Coded, Routed, packed])
def test_shared_codes_and_differing_counters_are_harmless(build):
    one = build()
    two, middle = copy.deepcopy(one), copy.deepcopy(one)
    for moved, half_way in zip(two.parameters(), middle.parameters(), strict=True):
        moved.data += 2 * (step := torch.randn_like(moved))
        half_way.data += step
    if build is Routed:
        two.calls += 5
    objective, expected = objective_of(one), cross_entropy(middle(X), Y).item()
    assert bs.line(objective, one, two, points=3).loss[1] == pytest.approx(expected, 1e-4)
    merged = bs.merge(objective, one, two.state_dict())
    for name, parameter in middle.named_parameters():
        torch.testing.assert_close(merged[name], parameter)


@pytest.mark.filterwarnings("ignore:.*worse than")
def test_any_two_precisions_merge_in_one_that_holds_both():
    objective = objective_of(nn.Linear(6, 3, bias=False).double())
    kinds = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
    for pair in permutations(kinds, 2):
        a, b = (torch.randn(3, 6).double().to(getattr(torch, kind)) for kind in pair)
        found = bs.merge(objective, {"weight": a}, {"weight": b}, align=False, repair=False)
        dtype = found["weight"].dtype
        assert all(each.to(dtype).double().equal(each.double()) for each in (a, b))
        assert found["weight"].equal(((a.double() + b.double()) / 2).to(dtype))


def normalised():
    layers = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(8, 3))


def tuned(model, resting):
    """Two fine-tunes, in which the layers at `resting` stay in evaluation mode."""
    states = []
    for net in (copy.deepcopy(model), copy.deepcopy(model)):
        for index in resting:
            net[index].eval()
        optimizer = torch.optim.Adam(net.parameters(), 0.03)
        for rows in torch.randint(len(X), (20, 32)):
            optimizer.zero_grad()
            cross_entropy(net(X[rows]), Y[rows]).backward()
            optimizer.step()
        states.append(net.state_dict())
    return states


@torch.no_grad()
def re_estimated(state, resting):
    model = normalised().eval()
    model.load_state_dict(state)
    for index in {1, 4} - set(resting):
        model[index].train().momentum = 1.0
    model(X)
    return model.eval()


@pytest.mark.filterwarnings("ignore:.*worse than")
@pytest.mark.parametrize(
    ("resting", "frozen_weights"), [((1, 4), 0), ((1,), 2), ((4,), 0), ((), 2)]
)
def test_only_the_batch_norms_that_were_live_are_estimated_again(resting, frozen_weights):
    model = normalised()
    model[:frozen_weights].requires_grad_(False)
    a, b = tuned(model, resting)
    objective = objective_of(model)
    losses = [cross_entropy(re_estimated(s, resting)(X), Y).item() for s in (a, mean(a, b), b)]
    tree = bs.compare(objective, a, b, align=False, curve=False, budget=1e-6, examples=len(X))
    line = tree["line"].loss
    assert line.sel(alpha=[0, 0.5, 1]).values == pytest.approx(losses, 1e-4)
    curve = bs.train_curve(objective, a, b, steps=2)
    for path in (curve.measure(points=2), bs.repaired_line(objective, a, b, points=2)):
        assert path.loss.values == pytest.approx(losses[::2], 1e-4)
    merged, best = bs.merge(objective, a, b), bs.best_merge(objective, a, b)
    for state in (merged, curve.at(0.5)):
        torch.testing.assert_close(
            state["4.running_var"], re_estimated(state, resting)[4].running_var
        )
    for name in (f"{index}.running_mean" for index in resting):
        assert all(state[name].equal(a[name]) for state in (merged, best, curve.at(0.5)))


@pytest.mark.filterwarnings("ignore:.*worse than")
def test_a_frozen_batch_norm_is_known_in_another_precision_and_order():
    model = normalised()
    model(X)
    a, b = tuned(model, (1, 4))
    order = torch.randperm(8)
    b = {n: t[order] if n[0] in "01" and t.ndim else t for n, t in b.items()}
    b = {name: t.half() for name, t in (b | {"3.weight": b["3.weight"][:, order]}).items()}
    merged = bs.merge(objective_of(model), a, b, align=False)
    torch.testing.assert_close(merged["1.running_var"], mean(a, b)["1.running_var"])


@pytest.mark.filterwarnings("ignore:.*(worse than|no batch-norm statistics)")
def test_statistics_that_were_not_saved_or_are_asked_for_are_estimated():
    model = normalised()
    states = tuned(model, ())
    bare = [{name: state[name] for name, _ in model.named_parameters()} for state in states]
    merged = bs.merge(objective_of(model), *bare)
    torch.testing.assert_close(merged["1.running_var"], re_estimated(merged, ())[1].running_var)
    a, b = tuned(model, (1, 4))
    asked = bs.line(objective_of(model, batchnorm="recompute"), a, b, points=2).loss[0]
    assert asked == pytest.approx(cross_entropy(re_estimated(a, ())(X), Y).item(), 1e-4)


@pytest.mark.filterwarnings("ignore:.*(worse than|no batch-norm statistics)")
def test_a_parent_without_statistics_is_measured_with_estimated_ones():
    model = normalised()
    bare = [{name: each[name] for name, _ in model.named_parameters()} for each in tuned(model, ())]
    whole = [re_estimated(model.state_dict() | each, ()) for each in bare]
    merged = bs.merge(objective_of(model), *bare, align=False, repair=False)
    expected = [cross_entropy(each(X), Y).item() for each in whole]
    assert merged.result.loss.values[:2] == pytest.approx(expected, 1e-4)
    torch.testing.assert_close(merged["1.running_var"], sum(m[1].running_var for m in whole) / 2)
    best = bs.best_merge(objective_of(model), *bare, budget=1e-3)
    assert not best["1.running_var"].equal(model[1].running_var)
    torch.testing.assert_close(bs.apply_recipe(best.result, model, *bare), dict(best))


@pytest.mark.filterwarnings("ignore:.*(torch.ao|quantiz|worse than|TypedStorage)")
def test_the_merge_of_a_partly_quantised_model_loads_into_it(tmp_path):
    model = packed()
    other = copy.deepcopy(model)
    other[1].bias.data += 1
    expected = model[1].bias.detach() + 0.5
    merged = bs.merge(objective_of(model), model, other, align=False, repair=False)
    torch.save(merged, tmp_path / "own.pt")
    save_weights(merged, tmp_path / "ours.pt")
    for state in (merged, *map(torch.load, tmp_path.iterdir())):
        other.load_state_dict(state)
        torch.testing.assert_close(other[1].bias.data, expected)
