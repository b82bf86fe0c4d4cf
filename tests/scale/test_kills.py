"""A few of the kills of benchmarks/kills.py, and real processes that share one output."""

import random
import sys

import pytest
import xarray as xr

import basinscope as bs
from benchmarks import kills

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    kills.train_checkpoints(folder)
    return folder


@pytest.mark.parametrize("name", ["line", "surface"])
def test_a_killed_command_resumes_to_the_same_numbers(name, root):
    trials, generator, count = kills.Trials(root, kills.COMMANDS[name]), random.Random(1), 0
    while count < 2:
        killed, repeated, difference = trials.killed(generator, 3)
        assert repeated <= killed and difference < 1e-5
        count += killed


def surface_into(out, seed):
    objective = kills.objective()
    try:
        bs.surface(objective, out.with_name("0.pt"), points=9, seed=seed, out=out)
    except bs.BasinscopeError as error:
        sys.exit(2 if "Another process" in str(error) or "seed was" in str(error) else 1)


def test_of_processes_given_one_output_exactly_one_writes_it(root):
    out = root / "contested.nc"
    processes = [kills.start(surface_into, out, seed) for seed in range(3)]
    for process in processes:
        process.join()
    codes = [process.exitcode for process in processes]
    assert sorted(codes) == [0, 2, 2]
    expected = bs.surface(kills.objective(), root / "0.pt", points=9, seed=codes.index(0))
    xr.testing.assert_allclose(bs.load(out), expected)
