"""What every method owes its users around every base."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from basinscope.optim import METHODS, RungeKutta
from tests.optim.problems import BASES, closure_of, flat, problem, reference_step

every_base = pytest.mark.parametrize("base", BASES)
every_method = pytest.mark.parametrize("method", METHODS)
both_probes = pytest.mark.parametrize("probe", ["gradient", "update"])


@every_base
@every_method
@both_probes
def test_steps_match_the_method_as_written(base, method, probe):
    """Weights, buffers, moments, the returned loss and the random state, all at once."""
    model, *batch = problem()
    twin = copy.deepcopy(model)
    optimizer = RungeKutta(BASES[base](model.parameters()), method, probe=probe)
    reference = BASES[base](twin.parameters())
    for seed in range(2):
        torch.manual_seed(seed)
        expected = reference_step(twin, reference, METHODS[method], probe, *batch)
        random_state = torch.get_rng_state()
        torch.manual_seed(seed)
        with torch.no_grad():
            loss = optimizer.step(closure_of(model, *batch))
        assert loss.item() == pytest.approx(expected.item(), rel=1e-12)
        assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-12)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]
    assert optimizer.state_dict().keys() == reference.state_dict().keys()
    assert model.unused.grad is None and model.head.bias.grad is None
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()


@every_base
@both_probes
def test_one_stage_is_the_base_bit_for_bit(base, probe):
    ends = []
    for wrap in (lambda b: b, lambda b: RungeKutta(b, "euler", probe=probe)):
        model, *batch = problem(torch.float32)
        optimizer = wrap(BASES[base](model.parameters()))
        for _ in range(4):
            optimizer.step(closure_of(model, *batch))
        ends.append((model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()))
    assert_close(*ends, rtol=0, atol=0)


@every_base
@pytest.mark.parametrize("method", ["midpoint", "heun", "ralston", "rk4"])
@both_probes
def test_an_exception_in_the_last_stage_changes_nothing(base, method, probe):
    model, *batch = problem(torch.float32)
    optimizer = RungeKutta(BASES[base](model.parameters()), method, probe=probe)
    closure = closure_of(model, *batch)
    optimizer.step(closure)

    def everything():
        return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()

    def interrupted():
        closure()
        if optimizer.stage == optimizer.tableau.stages - 1:
            raise KeyboardInterrupt

    before = copy.deepcopy(everything())
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupted)
    assert_close(everything(), before, rtol=0, atol=0)
    assert optimizer.stage == 0
    assert not torch.nn.modules.module._global_forward_pre_hooks


@every_method
def test_the_closure_runs_once_per_stage(method):
    model, *batch = problem()
    optimizer = RungeKutta(BASES["adam"](model.parameters()), method, probe="update")
    seen = []
    optimizer.step(lambda: (seen.append(optimizer.stage), closure_of(model, *batch)()))
    assert seen == list(range(METHODS[method].stages))


def through_state_dict(pair):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in pair], file)
    model = problem()[0]
    fresh = model, controlled_adam(model)
    file.seek(0)
    for part, state in zip(fresh, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    return fresh


def controlled_adam(model):
    base = torch.optim.Adam(model.parameters(), lr=0.01)
    return RungeKutta(base, "ralston", probe="update", tolerance=0.02, model=model)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_state_dict]
)
def test_a_copy_continues_exactly_as_the_original(duplicate):
    model, *batch = problem()
    original = model, controlled_adam(model)
    for _ in range(5):
        original[1].step(closure_of(model, *batch))
    assert original[1].multiplier < 1 and original[1].state
    twin = duplicate(original)
    for net, optimizer in (original, twin):
        torch.manual_seed(1)
        for _ in range(3):
            optimizer.step(closure_of(net, *batch))
    assert_close(twin[0].state_dict(), model.state_dict(), rtol=0, atol=0)
    assert twin[1].multiplier == original[1].multiplier


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attach", [lambda o: o, lambda o: o.base], ids=["wrapper", "base"])
def test_one_cycle_keeps_working_after_loading(attach):
    model, *batch = problem()
    twin = copy.deepcopy(model)
    optimizer = RungeKutta(BASES["momentum"](model.parameters()), probe="update")
    reference = BASES["momentum"](twin.parameters())
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(o, 0.5, total_steps=10)
        for o in (attach(optimizer), reference)
    ]
    for seed in range(5):
        optimizer.load_state_dict(optimizer.state_dict())
        torch.manual_seed(seed)
        optimizer.step(closure_of(model, *batch))
        torch.manual_seed(seed)
        reference_step(twin, reference, METHODS["heun"], "update", *batch)
        for scheduler in schedulers:
            scheduler.step()
    assert optimizer.param_groups is optimizer.base.param_groups
    assert optimizer.state is optimizer.base.state and optimizer.defaults is optimizer.base.defaults
    assert_close(flat(model), flat(twin))


def test_each_group_is_probed_at_its_own_rate():
    x, y = (torch.ones((), dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = RungeKutta(torch.optim.SGD([x], lr=0.5))
    optimizer.add_param_group({"params": [y], "lr": torch.tensor(0.25)})
    optimizer.step(lambda: ((x**2 + y**2) / 2).backward())
    assert [x.item(), y.item()] == [1 - h + h**2 / 2 for h in (0.5, 0.25)]


def test_hooks_fire_once_a_step():
    model, *batch = problem()
    optimizer = RungeKutta(BASES["adam"](model.parameters()), "rk4", probe="update")
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("wrapper"))
    optimizer.base.register_step_post_hook(lambda *_: calls.append("base"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.step(closure_of(model, *batch))
    optimizer.state_dict()
    assert calls == ["base", "wrapper", "save"]
    assert "'rk4', probe='update'" in repr(optimizer)


@pytest.mark.parametrize("name", ["Adafactor", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "Rprop"])
def test_the_update_probe_lands_where_any_base_would(name):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this torch has no {name}")
    torch.manual_seed(0)
    weight = torch.randn(3, 3, requires_grad=True)
    optimizer = RungeKutta(getattr(torch.optim, name)([weight], lr=0.1), probe="update")
    visited = []

    def closure():
        visited.append(weight.detach().clone())
        weight.grad = weight.detach().sin()

    optimizer.step(closure)
    twin, base = copy.deepcopy((weight, optimizer.base))
    twin.grad = twin.detach().sin()
    base.step()
    optimizer.step(closure)
    assert torch.equal(visited[-1], twin)
