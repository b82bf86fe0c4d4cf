from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.training.loop import initialise, train
from tests.basins import networks


def with_batchnorm():
    layers = [nn.Flatten()]
    for inputs in (64, 48):
        layers += [nn.Linear(inputs, 48, bias=False), nn.BatchNorm1d(48), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(48, 10))


BUILDERS = {"plain": lambda: networks.mlp(48), "batchnorm": with_batchnorm}


@pytest.fixture(scope="session")
def trained():
    """name -> an objective on the digits, and three networks trained apart on them."""
    data, held_out = bs.datasets.load("digits", examples=768), bs.datasets.load("digits", "test")

    def weights(build, seed):
        model = initialise(build, seed)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        train(model, optimizer, cross_entropy, data, epochs=15, batch_size=128, order_seed=seed)
        return model.state_dict()

    @cache
    def of(name):
        build = BUILDERS[name]
        objective = bs.Objective(build(), cross_entropy, data, held_out=held_out)
        return objective, *(weights(build, seed) for seed in range(3))

    return of
