"""No test, fixture or example depends on which others ran before it."""

import random

import numpy as np
import pytest
import torch


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded_generators():
    seed_everything()


def pytest_collectstart():
    seed_everything()  # For what a module draws when it is imported.


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # These are built before `seeded_generators` runs.
        seed_everything()


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in another order")


def pytest_collection_modifyitems(config, items):
    """Files stay together, or their shared fixtures would be built again and again."""
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)
        paths = list(dict.fromkeys(item.path for item in items))
        items.sort(key=lambda item: paths.index(item.path))
