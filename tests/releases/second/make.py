"""Write stored/ with the second release, commit dbc05c1.

    git worktree add ../second-release dbc05c1
    PYTHONPATH=../second-release/src python -m tests.releases.second.make

It uses that release's internals to interrupt jobs, and so runs with no other.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.jobs.job import StoredJob
from basinscope.jobs.product_cache import StoredProducts
from basinscope.slices.samples import Samples
from tests.releases import programs as first
from tests.releases.second import programs
from tests.releases.second.programs import STORED


def trained(model, data, start=None):
    if start:
        model.load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for rows in torch.randint(len(data[0]), (40, 6)):
        optimizer.zero_grad()
        cross_entropy(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()
    return model.state_dict()


def inputs():
    examples = torch.randn(96, 3).double()
    left = examples, (examples[:, 0] + 0.5 * examples[:, 2] ** 2 > 0.5).long()
    right = examples, (examples[:, 0] + examples[:, 1] > 0).long()
    base = programs.network().state_dict()
    weights = {
        "base": base,
        "left": trained(programs.network(), left, base),
        "right": trained(programs.network(), right, base),
        "other": trained(programs.network(), left),
        "third": trained(programs.network(), left),
    }
    weights["dead"] = weights["left"] | {"1.bias": torch.tensor([0.0] + [-50.0] * 5).double()}
    return {"data": {"left": left, "right": right}, "weights": weights}


def interrupted(job, owner, method, out, after=None, counts=lambda *_: True):
    """Press Ctrl-C once `method` has been called so often. Return the calls that were made."""
    real, calls = getattr(owner, method), []

    def counted(*arguments):
        if counts(*arguments):
            if len(calls) == after:
                raise KeyboardInterrupt
            calls.append(None)
        return real(*arguments)

    with patch.object(owner, method, counted), suppress(KeyboardInterrupt):
        job(out)
    return len(calls)


def unfinished(name):
    return STORED / "unfinished" / name / "result.nc"


def jobs():
    """Run each to its end. Then again, until 3 points are left or 4 products or trials stored."""
    for job in (programs.line, programs.compare):
        name = job.__name__
        points = interrupted(job, Samples, "packed", STORED / f"{name}.nc")
        interrupted(job, Samples, "packed", unfinished(name), points - 3)

    for job in (programs.surface, programs.inspect):
        job(STORED / f"{job.__name__}.nc")
        with patch.object(StoredProducts, "_is_worth_storing", lambda *_: True):
            interrupted(job, StoredProducts, "__call__", unfinished(job.__name__), 4)

    def is_trial(job, key, value):
        return key.startswith("trial")

    programs.learning_rate(STORED / "learning_rate.nc")
    interrupted(
        programs.learning_rate, StoredJob, "record", unfinished("learning_rate"), 4, is_trial
    )


def merges():
    model, found = programs.network("base"), {}
    tasks = {task: programs.objective(model, task) for task in ("left", "right")}
    searches = {"tasks": (tasks, *programs.weights("base")), "seeds": (tasks["left"], None)}
    for name, (objectives, base) in searches.items():
        checkpoints = programs.weights(*programs.MERGES[name])
        best = bs.best_merge(objectives, *checkpoints, base=base, budget=programs.AMPLE)
        bs.save(best.result, STORED / f"best_merge-{name}.nc")
        found[f"merge of {name}"] = dict(best)
    return found


def optimizer_state():
    model = first.network(first.inputs()["first"])
    optimizer = first.runge_kutta(model)
    first.train(model, optimizer, 3)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, STORED / "runge-kutta.pt")
    first.train(model, optimizer, 3)
    return model.state_dict()


def main(scratch):
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    torch.manual_seed(0)
    torch.save(inputs(), STORED / "inputs.pt")

    jobs()
    expected = merges() | {"runge-kutta": optimizer_state()}
    noise = bs.noise_scale(programs.objective(programs.network("base")))
    bs.save(noise, STORED / "noise_scale.nc")
    programs.monitored(programs.network("base"), STORED / "monitor", 40)
    whole = programs.monitored(programs.network("base"), scratch, 60)
    expected["monitor"] = first.numbers(whole.result)
    torch.save(expected, STORED / "expected.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
