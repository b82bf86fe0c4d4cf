"""What training holds still is held still in the measurements, as the model has it at the call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import basinscope as bs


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
