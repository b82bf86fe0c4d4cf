"""Real Ray clusters on loopback. They run in a process of their own, with a home of its own."""

import ipaddress
import json
import os
import socket
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import xarray as xr
from typer.testing import CliRunner

import basinscope as bs
from basinscope.cli import specs
from basinscope.cli.app import app
from basinscope.cli.options import Source
from basinscope.jobs import ray_parcels, ray_pools
from basinscope.jobs.ray_clusters import loopback_only
from basinscope.objective.base_job import Job
from basinscope.objective.landscape import landscape_of
from basinscope.studies.runner import run_study
from benchmarks import kills
from tests.cases import CASES
from tests.studies import toy

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")

SPEC = """
import os, signal, time
from pathlib import Path
import torch
import basinscope as bs

class Net(torch.nn.Linear):
    driver, folder = os.getpid(), Path.cwd()

    def forward(self, inputs):
        if os.getpid() != self.driver:
            self.on_worker()
        return super().forward(inputs).tanh()

    def on_worker(self):
        import ray
        (self.folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        while len(list(self.folder.glob("node-*"))) < 2:
            time.sleep(0.05)
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "."  # The copy's attributes are reset.
        if len(os.environ["CALLS"]) == 12:
            try:
                (self.folder / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass

def objective():
    torch.manual_seed(0)
    data = torch.randn(40, 3), torch.randn(40, 2)
    batches = iter([data])  # No worker could draw this again.
    return bs.Objective(Net(3, 2), lambda a, b: (a - b).square().mean(), batches, held_out=data)
"""


def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for p in processes if p.is_running() for each in p.net_connections()]
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


def in_own_process(scenario, folder):
    process = kills.start(at_home, scenario, folder)
    process.join(900)
    code = process.exitcode
    process.kill()
    assert code == 0


def at_home(scenario, folder):
    os.environ["HOME"] = str(folder)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  Or they starve beside other tests.
    os.chdir(folder)
    torch.set_num_threads(1)
    scenario()


def two_nodes():
    from ray.cluster_utils import Cluster

    Path("project.py").write_text(SPEC)
    objective = specs.load_objective(Source("project.py:objective"))
    Path("project.py").rename("gone")
    with ExitStack() as stack, loopback_only(stack) as options:
        options["temp_dir"] = options.pop("_temp_dir")
        os.environ["RAY_TMPDIR"] = str(Path.cwd())  # The test cluster notes its address there.
        Path("ray").mkdir()
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        for _ in range(2):
            cluster.add_node(num_cpus=1, **options)
        bs.save(bs.surface(objective, points=9), "alone.nc")
        bs.surface(objective, points=9, out="spread.nc", ray=cluster.address)
        for name, address in (("alone", None), ("spread", cluster.address)):
            toy.computed.clear()
            run_study(toy.STUDY, scale="cpu", out=name, ray=address)
        assert not toy.computed and not ray.is_initialized()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    in_own_process(two_nodes, folder)
    return folder


@pytest.mark.slow
def test_two_nodes_give_the_slice_of_one_process_although_a_worker_is_killed(folder):
    assert len(list(folder.glob("node-*"))) == 2 and (folder / "killed").exists()
    xr.testing.assert_equal(bs.load(folder / "spread.nc"), bs.load(folder / "alone.nc"))


@pytest.mark.slow
def test_two_nodes_give_the_study_of_one_process(folder):
    alone, spread = (bs.load(folder / name / "long-ends.nc") for name in ("alone", "spread"))
    xr.testing.assert_equal(spread, alone)


def locally():
    case = CASES["batchnorm_cnn"]()
    objective = case.objective(batchnorm="recompute")
    labels, rows = case.targets.sort()
    data = case.inputs[rows], labels
    in_order = bs.Objective(case.model, case.loss, data, batchnorm="batch", batch_size=4)
    with ray_pools.Pool.at("local") as pool:
        found = bs.line(landscape_of(objective).within(Job(pool)), None, case.moved(1), points=2)
        mixed = bs.line(landscape_of(in_order).within(Job(pool)), None, case.moved(1), points=2)
        adam = torch.optim.Adam(case.model.parameters())
        search = partial(bs.find_learning_rate, optimizer=adam, steps=40, batch_size=6)
        with warnings.catch_warnings(action="ignore", category=bs.BasinscopeWarning):
            spread, alone = search(landscape_of(objective).within(Job(pool))), search(objective)
        Path("listening").write_text(json.dumps(listening()))
        started = psutil.Process().children(recursive=True)
    xr.testing.assert_equal(found, bs.line(objective, None, case.moved(1), points=2))
    xr.testing.assert_equal(mixed, bs.line(in_order, None, case.moved(1), points=2))
    xr.testing.assert_equal(spread, alone)
    psutil.wait_procs(started, timeout=60)
    assert not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert os.environ["HOME"] == str(Path.cwd())


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_only_and_ends_with_the_call(tmp_path):
    in_own_process(locally, tmp_path)
    hosts = json.loads((tmp_path / "listening").read_text())
    assert len(hosts) >= 3
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


@pytest.mark.parametrize(
    "command", ["line", "surface", "trajectory", "inspect", "compare", "study"]
)
def test_each_command_passes_its_address_on(command, tmp_path):
    files = [str(tmp_path / f"{seed}.pt") for seed in range(3)]
    for seed, file in enumerate(files):
        torch.save({k: v + seed for k, v in kills.objective().model.state_dict().items()}, file)
    checkpoints = files[: {"line": 2, "compare": 2, "trajectory": 3}.get(command, 1)]
    what = ["shortcuts"] if command == "study" else ["benchmarks.kills:objective", *checkpoints]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        options = ["--ray", address, "--out", str(tmp_path / "out.nc")]
        result = CliRunner().invoke(app, [command, *what, *options])
    assert result.exit_code and f"No Ray cluster at {address}" in " ".join(result.stderr.split())


def test_a_bad_address_is_refused(mlp, tmp_path):
    with pytest.raises(bs.BasinscopeError, match="HOST:PORT"):
        bs.surface(mlp.objective(), points=2, ray="yes", out=tmp_path / "surface.nc")
    assert not list(tmp_path.iterdir())
    with socket.socket() as deaf, pytest.raises(bs.BasinscopeError, match="No Ray cluster at"):
        deaf.bind(("127.0.0.1", 0))
        bs.surface(mlp.objective(), points=2, ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_a_parcel_keeps_ties_and_types_and_names_what_cannot_travel():
    model = ray_parcels.unpacked(ray_parcels.packed(CASES["tied"]().model))
    assert model.head.weight is model.embed.weight and model.head.weight.requires_grad
    odd = [
        torch.ones(3, 2).bfloat16().T,
        torch.tensor(True),
        torch.zeros(0, 2),
        torch.eye(3)[1, :1],
    ]
    torch.testing.assert_close(ray_parcels.unpacked(ray_parcels.packed(odd)), odd)
    with pytest.raises(bs.BasinscopeError, match="cannot be sent"):
        ray_parcels.packed(threading.Lock())


def test_there_is_a_worker_for_each_gpu_or_else_for_each_cpu_that_has_memory():
    cpus = [{"CPU": 8, "memory": 3e9}, {"CPU": 2, "memory": 64e9}]
    assert ray_pools.worker_capacity(cpus, 10**9)[0] == 5
    assert ray_pools.worker_capacity([*cpus, {"CPU": 64, "GPU": 4}], 10**9) == (
        4,
        {"num_gpus": 1, "num_cpus": 0},
    )
