"""No test, fixture or example depends on those before it, or on how busy the machine is."""

import gc
import os
import random

import numpy as np
import pytest
import torch

from basinscope.objective import autotuning
from basinscope.slices.evaluation import strategies


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded_generators():
    seed_everything()


@pytest.fixture(autouse=True, scope="session")
def steady_stopwatch():
    """Whatever is timed to choose a batch size or a fast path takes a millisecond."""

    def timed(_, run):
        run()
        return 1e-3

    with pytest.MonkeyPatch.context() as patch:
        for module in (autotuning, strategies):
            patch.setattr(module, "timed", timed)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """Only a power cut would show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries make a million lasting objects, which the collector would visit again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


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
