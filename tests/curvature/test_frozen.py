"""What training holds still is held still in the measurements, as the model has it at the call."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import basinscope as bs
from basinscope.objective.landscape import landscape_of


def dense_hessian(model, inputs, targets):
    """In float64, over what is trainable, with each module in the mode that it has."""
    model = copy.deepcopy(model).double()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    inputs = inputs.double() if inputs.is_floating_point() else inputs

    def loss(flat):
        parts = flat.split([p.numel() for p in named.values()])
        weights = {n: part.view_as(p) for (n, p), part in zip(named.items(), parts, strict=True)}
        return F.cross_entropy(functional_call(model, weights, (inputs,)), targets)

    return torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(named.values()))


def sharpness(model, inputs, targets):
    return torch.linalg.eigvalsh(dense_hessian(model, inputs, targets))[-1].item()


class Padded(nn.Module):
    """Token 1 is padding. "constant" says so without `padding_idx`, for the oracle."""

    def __init__(self, lookup, tied):
        super().__init__()
        self.lookup, self.embed = lookup, nn.Embedding(5, 3, 1, scale_grad_by_freq=lookup == "freq")
        self.head = nn.Linear(3, 5)
        self.register_buffer("padding", torch.randn(3))
        self.embed.weight.data[1] = self.padding
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        if self.lookup == "constant":
            rows = torch.where(tokens[..., None] == 1, self.padding, self.embed.weight[tokens])
        elif self.lookup == "functional":
            rows = F.embedding(tokens, self.embed.weight, -4)
        else:
            rows = self.embed(tokens)
        return self.head(rows.tanh().mean(1))


@pytest.mark.parametrize("method", ["autograd", "finite-difference"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lookup", ["module", "functional", "freq"])
def test_the_padding_row_is_a_constant(lookup, tied, method):
    model, tokens, targets = Padded(lookup, tied), torch.randint(5, (40, 6)), torch.arange(40) % 5
    tokens[:, 3:] = 1
    objective = bs.Objective(model, F.cross_entropy, (tokens, targets))
    found = bs.hessian(objective, method=method).dense().double()
    model.lookup = "constant"
    torch.testing.assert_close(found, dense_hessian(model, tokens, targets), atol=1e-5, rtol=1e-4)


def quantisation_aware(version, inputs, targets):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model, copy.deepcopy(model).eval().apply(quantization.disable_observer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantisation_observers_keep_their_stored_scales(version):
    inputs = torch.randn(48, 4)
    targets = inputs[:, :3].argmax(1)
    model, still = quantisation_aware(version, inputs, targets)
    before, inputs = copy.deepcopy(model.state_dict()), 3 * inputs  # Beyond what was observed.
    objective = bs.Objective(model, F.cross_entropy, (inputs, targets), batch_size=8)
    expected = F.cross_entropy(still(inputs), targets).item()
    assert bs.line(objective, None, None, points=9).loss.values == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), before)
    assert all("forward" not in vars(layer) for layer in model.modules())


def two_layers(*between):
    model = nn.Sequential(nn.Linear(4, 6), *between, nn.Tanh(), nn.Linear(6, 3))
    inputs = 5 * torch.randn(64, 4) + 2
    return model, inputs, (inputs @ torch.randn(4, 3)).argmax(1)


def test_one_objective_follows_what_is_frozen_at_each_call():
    model, *data = two_layers()
    model[0].requires_grad_(False)
    objective = bs.Objective(model, F.cross_entropy, tuple(data))
    for first, last in [(False, True), (True, True), (True, False)]:
        model[0].requires_grad_(first)
        model[-1].requires_grad_(last)
        expected = dense_hessian(model, *data).float()
        torch.testing.assert_close(bs.hessian(objective).dense(), expected, atol=1e-4, rtol=1e-4)
    model.requires_grad_(False)  # As for inference, which says nothing about training.
    assert bs.hessian(objective).size == len(expected)


def test_a_stored_surface_is_not_resumed_with_other_parameters_frozen(tmp_path):
    model, *data = two_layers()
    objective = bs.Objective(model, F.cross_entropy, tuple(data))
    bs.surface(objective, points=3, out=tmp_path / "surface.nc")
    model[0].requires_grad_(False)
    with pytest.raises(bs.BasinscopeError, match="other parameters are frozen"):
        bs.surface(objective, points=3, out=tmp_path / "surface.nc")


class RestingNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


# How a user freezes the first of two batch norms, and then leaves the model.
FREEZINGS = {
    "eval() on the layer": lambda model: model[1].eval(),
    "frozen, and all in eval()": lambda model: model.eval()[1].requires_grad_(False),
    "by its own train()": lambda model: model.__setitem__(1, RestingNorm(6)) or model.eval(),
}


@pytest.mark.parametrize("freezing", FREEZINGS)
def test_curvature_as_in_training_keeps_a_frozen_batch_norm_at_rest(freezing):
    model, *data = two_layers(nn.BatchNorm1d(6), nn.Linear(6, 6), nn.BatchNorm1d(6))
    FREEZINGS[freezing](model)
    objective = bs.Objective(model, F.cross_entropy, tuple(data), batchnorm="batch")
    found = bs.hessian(objective).dense()
    model.train()[1].eval()
    torch.testing.assert_close(found, dense_hessian(model, *data).float(), atol=1e-3, rtol=1e-3)


def test_a_batch_norm_with_frozen_weights_may_still_follow_its_batches():
    model, *data = two_layers(nn.BatchNorm1d(6).requires_grad_(False))
    objective = bs.Objective(model, F.cross_entropy, tuple(data), batchnorm="batch")
    expected = dense_hessian(model, *data).float()
    model.eval()  # As for validation.
    torch.testing.assert_close(bs.hessian(objective).dense(), expected, atol=1e-3, rtol=1e-3)


def test_trials_of_a_rate_leave_layers_in_evaluation_mode_there():
    model, *data = two_layers(nn.BatchNorm1d(6), nn.Dropout(), nn.Dropout())
    modes = set()
    for index in (1, 2, 3):
        model[index].register_forward_hook(lambda m, *_, i=index: modes.add((i, m.training)))
    model[1:3].eval()
    objective = bs.Objective(model, F.cross_entropy, tuple(data))
    with warnings.catch_warnings(action="ignore"):  # The trials are short.
        bs.find_learning_rate(
            objective, torch.optim.SGD(model.parameters()), steps=60, batch_size=8
        )
    assert {index for index, training in modes if training} == {3}


@pytest.mark.parametrize("large_base", [False, True])
def test_a_monitor_follows_a_layer_that_is_unfrozen_in_mid_run(large_base, monkeypatch):
    if large_base:
        monkeypatch.setattr("basinscope.objective.footprint.LARGE_MODEL", 0)
    model, *data = two_layers()
    model[0].requires_grad_(False)
    optimizer, start = torch.optim.SGD(model.parameters(), 0.02), copy.deepcopy(model)
    objective = bs.Objective(model, F.cross_entropy, tuple(data))
    with bs.Monitor(objective, optimizer, every=20, tol=1e-3) as monitor:
        for step in range(40):
            model[0].requires_grad_(step >= 10)
            optimizer.zero_grad()
            F.cross_entropy(model(data[0]), data[1]).backward()
            optimizer.step()
            monitor.step()
    now, then = (nn.utils.parameters_to_vector(each.parameters()) for each in (model, start))
    last = monitor.result.isel(step=-1)
    assert last.sharpness == pytest.approx(sharpness(model, *data), rel=0.01)
    assert last.distance == pytest.approx(
        (now - then).norm().item(), rel=0.03 if large_base else 1e-5
    )


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.temperature, self.scales, self.calls = 1.0, {"default": 1.0}, 0
        self.register_buffer("mask", torch.ones(3), persistent=False)
        self.activation = nn.Tanh()

    def forward(self, x):
        scale = self.scales["default"] / self.temperature
        return self.activation(super().forward(x)) * self.mask * scale


CHANGES = {
    "a number": lambda model: setattr(model, "temperature", 0.1),
    "an entry of a dict": lambda model: model.scales.update(default=3.0),
    "a buffer that is not saved": lambda model: model.mask[:1].zero_(),
    "an activation": lambda model: setattr(model, "activation", nn.ReLU()),
    "a hook": lambda model: model.register_forward_hook(lambda *call: 2 * call[-1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_settings_are_followed_in_the_model_and_refused_in_another(change):
    model, inputs, targets = Tempered(), *two_layers()[1:]
    objective, other = bs.Objective(model, F.cross_entropy, (inputs, targets)), Tempered()
    CHANGES[change](other)
    for call in (bs.line, bs.merge, bs.best_merge):
        with pytest.raises(bs.BasinscopeError, match="computes something else"):
            call(objective, model, other)
    CHANGES[change](model)
    for weights in (model, other):
        expected = F.cross_entropy(weights(inputs), targets).item()
        assert objective.evaluate(weights).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_setting_that_changes_no_result_costs_no_new_copy():
    model, other, data = Tempered(), Tempered(), two_layers()[1:]
    objective = bs.Objective(model, F.cross_entropy, data)
    before, model.calls, other.calls = landscape_of(objective), 5, 7
    assert landscape_of(objective).has_model_of(before)
    expected = F.cross_entropy(other(data[0]), data[1]).item()
    assert objective.evaluate(other).loss.item() == pytest.approx(expected, rel=1e-5)
