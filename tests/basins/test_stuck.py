import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import basinscope as bs
from basinscope.basins import stuck
from basinscope.basins.stuck import stuck_branches
from basinscope.training.loop import initialise
from tests.basins import networks
from tests.basins.test_alignment import objective_of
from tests.basins.test_zero_start import IMAGES, ROWS, linear, residual

DATA = (ROWS, ROWS.flip(1))


def branches(model):
    return stuck_branches(bs.Objective(model, mse_loss, DATA))


@pytest.mark.parametrize("init", ["zero", "near_zero"])
@pytest.mark.parametrize("mid", [None, "relu"])
@pytest.mark.parametrize("layers", [1, 2, 3, 4])
def test_three_or_more_layers_at_zero_are_stuck(layers, mid, init):
    result = branches(
        initialise(lambda: bs.models.ShortcutNet(8, 3, layers, mid=mid, init=init), 0)
    )
    assert list(result.stuck.values) == [layers > 2] * 3
    if layers > 2:  # The loss changes as tⁿ along a ray.
        np.testing.assert_allclose(result.gradient_ratio, 4.0 ** (1 - layers), rtol=0.05)
        np.testing.assert_allclose(result.curvature_ratio, 4.0 ** (2 - layers), rtol=0.05)


def shrunk(*layers, biases=True):
    block = residual(*layers)
    for layer in layers:
        if isinstance(layer, nn.Linear):
            layer.weight.data *= 0.01
            layer.bias.data *= 0.01 if biases else 1
    return block


def test_only_the_flat_branch_is_named():
    def build():
        return nn.Sequential(
            shrunk(linear(), nn.Tanh(), linear(), nn.Tanh(), linear()),
            shrunk(linear(), nn.Tanh(), linear(), nn.Tanh(), linear(), biases=False),
            shrunk(linear(), linear(), nn.BatchNorm1d(8), linear()),
            residual(linear(), nn.Tanh(), linear(), nn.Tanh(), linear()),
        )

    result = branches(initialise(build, 0))
    assert list(result.near_zero.values) == [3, 3, 1, 0]
    assert list(result.branch.values[result.stuck.values]) == ["0.body"]


def test_attention_at_zero_is_a_saddle_in_its_values_and_output():
    model = networks.transformer("llama", num_key_value_heads=3)
    for tensor in model.model.layers[0].parameters():
        tensor.data *= tensor.ndim == 1
    result = stuck_branches(objective_of(model))
    assert list(result.near_zero.values[:2]) == [4, 3]
    assert list(result.branch.values[result.stuck.values]) == ["model.layers.0.mlp"]


def test_no_curvature_is_taken_when_no_branch_is_suspect(monkeypatch, tmp_path):
    monkeypatch.delattr(stuck, "hessian")
    model = networks.resnet()
    bs.zero_start(model, IMAGES)
    for each, count in ((model, 4), (networks.mlp(), 0)):
        result = stuck_branches(bs.Objective(each, cross_entropy, (IMAGES, torch.arange(2))))
        bs.save(result, tmp_path / "branches.nc")
        assert bs.load(tmp_path / "branches.nc").stuck.values.tolist() == [False] * count
