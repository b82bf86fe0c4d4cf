"""The command line, as a user drives it."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
import typer.main
import xarray as xr
from typer.testing import CliRunner

import basinscope as bs
from basinscope.cli.app import app
from basinscope.studies import demonstration
from tests.cases import CASES
from tests.oracles import near, plain_loss
from tests.reporting.examples import bowl

pytestmark = pytest.mark.usefixtures("small_pictures")

SPEC = "my_project.py:objective"
LOGS = "my_project.py:logs"
PROJECT = """
from tests.cases import CASES

def objective(name: str = "mlp", seed=0):
    print("chatter from the user's code")
    return CASES[name]().objective(seed=seed)

def crashes():
    return 1 / 0

def forgets():
    pass

def logs():
    from basinscope.runtime.logs import gave_up
    gave_up("a fast path", "it is slow")
    return objective()
"""


@pytest.fixture(autouse=True)
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    case = CASES["mlp"]()
    (tmp_path / "my_project.py").write_text(PROJECT)
    for epoch in (1, 2, 10):
        torch.save(case.moved(epoch), f"epoch{epoch}.pt")
    yield case
    sys.modules.pop("my_project", None)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def summary_of(command):
    result = run(f"{command} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_help_does_not_import_torch():
    code = "import runpy, sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "runpy.run_module('basinscope', run_name='__main__')"
    shown = subprocess.run(
        [sys.executable, "-c", code, "compare", "--help"], capture_output=True, text=True
    )
    assert "--budget" in shown.stdout
    assert shown.stdout.endswith("False\n")


@pytest.mark.parametrize(
    "command",
    [f"inspect {SPEC} epoch1.pt --stages convergence", f"compare {SPEC} epoch1.pt epoch2.pt"],
)
def test_a_diagnosis_writes_its_folder(command, tmp_path, unrendered_figures):
    result = run(f"{command} --out out --budget 2h --json")
    summary = json.loads(result.stdout)
    assert "Plan for a budget of 7200 s" in result.stderr
    assert "chatter" in result.stderr
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["findings"][0]["headline"] in (tmp_path / "out/report.html").read_text()
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"summary.json", "report.html", *summary["files"]}
    assert bs.load(f"out/{summary['kind']}.nc").attrs["verdict"] == summary["verdict"]


def test_line_report_and_export(case, tmp_path):
    summary = summary_of("line my_project:objective epoch1.pt epoch2.pt --x=-1:1:5 --arg seed=3")
    with xr.open_dataset("line.nc") as line:
        assert line.alpha.values.tolist() == [-1, -0.5, 0, 0.5, 1]
        assert float(line.loss.sel(alpha=1)) == near(plain_loss(case, case.moved(2)))
        assert (summary["barrier"], line.attrs["seed"]) == (line.barrier, 3)
    assert run("report line.nc --out page.html").exit_code == 0
    assert "epoch2.pt" in (tmp_path / "page.html").read_text()
    assert run("export line.nc --out line.csv").exit_code == 0
    assert len((tmp_path / "line.csv").read_text().splitlines()) == 6


def test_several_files_are_compared_under_their_names(tmp_path):
    for name in ("a/surface.nc", "b/surface.nc"):
        bs.save(bowl(), name)
    assert run("report a/surface.nc b/surface.nc").exit_code == 0
    assert (tmp_path / "report.html").read_text("utf-8").count('<div class="picture">') == 1
    assert run("export a/surface.nc b/surface.nc --out f.svg --vmax 9 --no-caption").exit_code == 0
    picture = (tmp_path / "f.svg").read_text("utf-8")
    assert ">b/surface.nc<" in picture
    assert "The loss is" not in picture


def test_surface_takes_a_range_for_each_axis_and_a_key(case):
    torch.save({"model": case.moved(1), "ema": case.moved(2)}, "both.pt")
    summary_of(f"surface {SPEC} both.pt --key ema --x=-1:1:3 --y=0:2:2")
    surface = bs.load("surface.nc")
    assert surface.loss.shape == (2, 3)
    assert float(surface.loss.sel(x=0, y=0)) == near(plain_loss(case, case.moved(2)))


def test_verbose_shows_the_log_of_that_run_alone():
    assert "Gave up a fast path: it is slow" in run(f"eigenvalues {LOGS} --verbose").stderr
    assert "Gave up" not in run(f"eigenvalues {LOGS}").stderr
    for command in typer.main.get_command(app).commands.values():
        assert any("--verbose" in parameter.opts for parameter in command.params)


def test_a_stream_without_our_symbols_gets_them_spelled_out():
    code = "from basinscope.cli.app import app, main; "
    code += "app.command('say')(lambda: print(line)); main()"
    code = f"line = {'λ = −1 ± 2 ∞'!a}; {code}"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", code, "say"], env=environment, capture_output=True)
    assert done.stdout.decode("cp1252").strip() == r"lambda = -1 ± 2 \u221e"


def test_curvature_commands(case):
    exact = bs.spectrum(case.objective(), "epoch1.pt").eigenvalue.values
    found = summary_of(f"eigenvalues {SPEC} epoch1.pt -k 2")["eigenvalue"]
    assert found == pytest.approx(exact[:2], rel=1e-3)
    scaled = summary_of(f"eigenvalues {SPEC} epoch1.pt --preconditioner weights")
    expected = bs.spectrum(case.objective(), "epoch1.pt", preconditioner="weights").eigenvalue
    assert scaled["eigenvalue"] == pytest.approx(expected.values[:1], rel=1e-3)
    called = bs.eigenvalues(case.objective(), "epoch1.pt", preconditioner="weights")
    for name in ("population", "population_low", "population_high"):
        assert scaled[name] == pytest.approx(called[name].values, rel=1e-3)
    assert summary_of(f"density {SPEC} epoch1.pt --probes 2")["max_eigenvalue"] == near(
        exact[0], 1e-3
    )


def test_trajectory_takes_several_runs():
    shutil.copytree(".", "short", ignore=shutil.ignore_patterns("epoch2.pt"))
    summary_of(f"trajectory {SPEC} --run . --run short --points 2")
    found = bs.load("trajectory.nc")
    assert list(found.run) == ["."] * 3 + ["short"] * 2
    assert found.checkpoint_loss[[0, 2]].values == pytest.approx(found.checkpoint_loss[3:].values)


@pytest.mark.parametrize("checkpoints", [".", "epoch1.pt epoch10.pt epoch2.pt"])
def test_trajectory_puts_checkpoints_in_order(checkpoints):
    summary_of(f"trajectory {SPEC} {checkpoints} --points 2")
    assert list(bs.load("trajectory.nc").checkpoint) == ["epoch1.pt", "epoch2.pt", "epoch10.pt"]


@pytest.mark.parametrize("name", ["merged.pt", "merged.safetensors"])
def test_merge_writes_the_checkpoint_whose_loss_it_shows(name, case):
    networks = summary_of(f"merge {SPEC} epoch1.pt epoch2.pt --out {name}")["networks"]
    losses = {network["name"]: network["loss"] for network in networks}
    assert losses["merged"] == near(plain_loss(case, bs.load_weights(name)))
    assert losses["epoch1.pt"] == near(plain_loss(case, case.moved(1)))


def test_demo(monkeypatch, tmp_path):
    monkeypatch.setattr(demonstration, "EPOCHS", 2)
    monkeypatch.setattr(demonstration, "PLANE_POINTS", 3)
    load = bs.datasets.load
    monkeypatch.setattr(bs.datasets, "load", lambda *named: load(*named, examples=64))
    summary = summary_of("demo --out demo")
    assert summary["checkpoints"] == ["sgd.pt", "adam.pt"]
    assert summary["inspect"]["learning_rate"]["optimizer"] == "Adam"
    assert summary["inspect"]["held_out_loss"] > 0
    assert summary["broken"]["problems"][0]["kind"] == "gradients not cleared"
    assert "state scales it" in (tmp_path / "demo/report.html").read_text("utf-8")


def test_inspect_opens_with_the_problem_and_its_fix(case):
    torch.save(case.moved(1) | {"3.bias": torch.full((3,), torch.nan)}, "nan.pt")
    result = run(f"inspect {SPEC} nan.pt")
    assert result.exit_code == 0
    assert result.stdout.split("\n\n")[0].splitlines() == [
        "nan.pt is not finite: the weights of layer 3 hold NaN or infinity.",
        "Go back to a checkpoint from before it diverged, and lower the learning rate.",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect my_project.py", "SPEC is 'my_project.py'"),
        ("inspect absent.py:objective", "absent.py does not exist"),
        ("inspect no.such.package:objective", "does not import: ModuleNotFoundError"),
        ("inspect broken.py:objective", "broken.py does not import: SyntaxError"),
        ("inspect my_project.py:objectiv", "It has: objective, crashes, forgets"),
        ("inspect my_project.py:crashes", "my_project.py, line 9"),
        ("inspect my_project.py:forgets", "returned a NoneType"),
        ("inspect hf:some/model", "Add --text"),
        (f"inspect {SPEC} --arg size=3", "unexpected keyword argument 'size'"),
        (f"inspect {SPEC} --arg seed", "key=value"),
        (f"inspect {SPEC} --budget soon", "--budget is 'soon'"),
        (f"inspect {SPEC} --batchnorm off", "batchnorm is 'off'"),
        (f"inspect {SPEC} epoch3.pt", "epoch3.pt does not exist"),
        (f"inspect {SPEC} cut.pt", "cut.pt is truncated"),
        (f"inspect {SPEC} epoch1.pt --arg name=lstm", "epoch1.pt does not fit"),
        (f"inspect {SPEC} --out epoch1.pt", "which is a file"),
        (f"compare {SPEC} epoch1.pt", "at least 2"),
        (f"compare {SPEC} epoch1.pt nan.pt", "The loss at nan.pt"),
        (f"surface {SPEC} --points 40000", "1,600,000,000 points"),
        (f"surface {SPEC} --out epoch1.pt", "a result is a .nc file"),
        (f"surface {SPEC} --out epoch1.pt/surface.nc", "not a folder"),
        (f"merge {SPEC} epoch1.pt epoch2.pt --out epoch2.pt", "which is an input"),
        ("report epoch1.pt --out page.html", "epoch1.pt"),
    ],
)
def test_bad_input_gets_a_few_lines_and_changes_nothing(command, message, case, tmp_path):
    (tmp_path / "broken.py").write_text("def objective(:")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "epoch1.pt").read_bytes()[:500])
    torch.save({name: value * torch.nan for name, value in case.moved(1).items()}, "nan.pt")

    def files():
        return {
            p: p.is_dir() or p.read_bytes() for p in tmp_path.iterdir() if p.name != "__pycache__"
        }

    before, result = files(), run(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 4
    assert files() == before


@pytest.mark.filterwarnings("ignore::basinscope.errors.BasinscopeWarning")
def test_learning_rate_is_the_library_call_with_a_report(case, tmp_path):
    plan = f"learning-rate {SPEC} epoch1.pt --steps 40 --batch-size 8 --schedule cosine --clip 2"
    summary = summary_of(f"{plan} --optimizer sgd --optimizer-arg momentum=0.9 --out found")
    optimizer = torch.optim.SGD(case.model.parameters(), momentum=0.9)
    options = {"steps": 40, "batch_size": 8, "schedule": "cosine", "clip": 2}
    expected = bs.find_learning_rate(case.objective(), optimizer, weights="epoch1.pt", **options)
    xr.testing.assert_equal(bs.load("found/learning-rate.nc"), expected)
    assert summary["rate"] == expected.rate
    assert "Loss against learning rate" in (tmp_path / "found/report.html").read_text()
    (tmp_path / "groups.py").write_text(
        "import torch\n"
        "def build(model, ratio):\n"
        "    first, *rest = model.parameters()\n"
        "    return torch.optim.Adam([{'params': first}, {'params': rest, 'lr': ratio}], lr=1)\n"
    )
    summary = summary_of(f"{plan} --optimizer groups.py:build --optimizer-arg ratio=4")
    assert summary["group_rate"] == [summary["rate"], 4 * summary["rate"]]
    for mistake, words in {"adma": "one of Adadelta", "sgd --optimizer-arg beta=1": "beta"}.items():
        result = run(f"{plan} --optimizer {mistake}")
        assert result.exit_code == 2 and words in result.stderr


@pytest.mark.filterwarnings("ignore::basinscope.errors.BasinscopeWarning")
def test_commands_read_the_run_from_a_training(tmp_path, unrendered_figures):
    (tmp_path / "planned.py").write_text(
        "import torch, basinscope as bs\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    model, x = torch.nn.Linear(3, 3), torch.randn(64, 3)\n"
        "    objective = bs.Objective(model, torch.nn.MSELoss(), (x, x))\n"
        "    sgd = torch.optim.SGD(model.parameters(), momentum=0.9)\n"
        "    return bs.Training(objective, sgd, steps=40, batch_size=8, schedule='cosine')\n"
    )
    run("learning-rate planned.py:build --batch-size 4 --out found")
    expected = bs.find_learning_rate(runpy.run_path("planned.py")["build"](), batch_size=4)
    xr.testing.assert_equal(bs.load("found/learning-rate.nc"), expected)
    summary = summary_of("inspect planned.py:build --stages sharpness --budget 2h")
    assert summary["learning_rate"]["optimizer"] == "SGD with momentum"


def test_stages_add_up_over_commas_and_repeats(unrendered_figures):
    run(f"inspect {SPEC} epoch1.pt --stages problems,loss --stages sharpness --out out --budget 2h")
    assert {"signals", "eigenvalues"} <= set(bs.load("out/inspect.nc").children)
