"""No command replaces an input, nor another's file unasked, nor leaves files that disagree."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import xarray as xr
from safetensors.torch import load_file, save_file

import basinscope as bs
from basinscope.basins.merging import search
from basinscope.cli.report_folders import ReportFolder
from basinscope.jobs.job import run_job
from basinscope.objective.landscape import landscape_of
from basinscope.reporting import page
from tests.cli.test_commands import run
from tests.kill_points import assert_never_mixed, contents, kill_points

pytestmark = pytest.mark.usefixtures("unrendered_figures")

PROJECT = """
import torch, basinscope as bs

class Pretrained(torch.nn.Linear):
    pass

class Tempered(torch.nn.Linear):
    temperature = 1.0
    def get_extra_state(self): return {"temperature": self.temperature, "unit": "kelvin"}
    def set_extra_state(self, state): self.temperature = state["temperature"]
    def forward(self, x): return super().forward(x) / self.temperature

def plain(kind=torch.nn.Linear):
    torch.manual_seed(0)
    data = torch.randn(90, 4), torch.randint(3, (90,))
    return bs.Objective(kind(4, 3), torch.nn.functional.cross_entropy, data)

def reads():
    torch.load("other.pt")
    return plain()

def tempered(): return plain(Tempered)

def pretrained():
    Pretrained.save_pretrained = None
    return plain(Pretrained)
"""
MERGE = "merge linear.py:plain"


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"weight": torch.randn(3, 4, generator=generator), "bias": torch.full((3,), 1.0 * seed)}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(search, "_STEPS", {"checkpoint": 1, "layer": 1})
    monkeypatch.setattr(page, "panels_of", lambda *_, **__: [])  # Drawing is slow.
    Path("linear.py").write_text(PROJECT)
    for seed, name in enumerate(["a", "b", "c", "other"]):
        torch.save(weights(seed), f"{name}.pt")
    for seed in (1, 2):
        Path(f"run/checkpoint-{seed}").mkdir(parents=True)
        save_file(weights(seed), f"run/checkpoint-{seed}/model.safetensors")
    yield
    sys.modules.pop("linear", None)


def succeeds(command):
    result = run(command)
    assert result.exit_code == 0, result.stderr
    return result


def is_refused(command, words):
    before, result = contents(), run(command)
    assert result.exit_code == 2 and words in result.stderr, result.stderr
    assert contents() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "plain a.pt b.pt --out run/../a.pt",
        "plain a.pt b.pt --out ~/a.pt",
        "plain a.pt b.pt --out soft.pt",
        "plain soft.pt b.pt --out a.pt",
        "plain a.pt b.pt --out hard.pt",
        "plain a.pt b.pt --best --base c.pt --out ./c.pt",
        "plain run --out run/checkpoint-2/model.safetensors",
        "plain run/checkpoint-1/ a.pt --out run/checkpoint-1/model.safetensors",
        "plain linked a.pt --out c.pt",
        "plain part-1-of-2.safetensors a.pt --out part-2-of-2.safetensors",
        "plain adapter a.pt --out run/checkpoint-1/model.safetensors",
        "plain hf:some/model a.pt --out hub/models--some--model/snapshots/1/model.safetensors",
        "plain a.pt b.pt --arg start=c.pt --out c.pt",
        "reads a.pt b.pt --out other.pt",
        "pretrained run --out run/",
        "pretrained run --out run/checkpoint-1",
        "pretrained linked a.pt --out run/..",
    ],
)
def test_no_spelling_of_an_input_is_replaced(arguments, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    shutil.copytree("run/checkpoint-1", "hub/models--some--model/snapshots/1")
    Path("soft.pt").symlink_to("a.pt")
    Path("hard.pt").hardlink_to("a.pt")
    for folder in ("linked", "adapter"):
        Path(folder).mkdir()
    Path("linked/model.pt").symlink_to("../c.pt")
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path":"run/checkpoint-1"}')
    for number, (name, tensor) in enumerate(weights(5).items(), 1):
        save_file({name: tensor}, f"part-{number}-of-2.safetensors")
    is_refused(f"merge linear.py:{arguments} --overwrite", " input")


def test_a_merge_cannot_pass_for_the_weights_of_a_checkpoint_folder():
    Path("run/checkpoint-2/model.safetensors").unlink()
    torch.save(weights(2), "run/checkpoint-2/weights.pt")
    is_refused(f"{MERGE} run --out run/checkpoint-2/mean.safetensors", "inside the checkpoint")


@pytest.mark.parametrize("out", ["mean.pt", "mean.safetensors"])
def test_only_the_same_merge_replaces_its_file_unasked(out):
    succeeds(f"{MERGE} a.pt b.pt --out {out}")
    succeeds(f"{MERGE} ./a.pt b.pt --out {out}")
    is_refused(f"{MERGE} a.pt c.pt --out {out}", "--overwrite")
    succeeds(f"{MERGE} a.pt c.pt --out {out} --overwrite --no-repair")
    read, write = (torch.load, torch.save) if out == "mean.pt" else (load_file, save_file)
    torch.testing.assert_close(read(out)["bias"], torch.ones(3))
    write({name: tensor + 1 for name, tensor in read(out).items()}, out)  # Trained further.
    is_refused(f"{MERGE} a.pt c.pt --out {out} --no-repair", "--overwrite")


@pytest.mark.parametrize(
    "name", ["best.pt", "best.merge.nc", "best.mergekit.yml", "best.report.html"]
)
def test_no_file_of_a_search_replaces_someone_elses(name):
    shutil.copy("other.pt", name)
    is_refused(f"{MERGE} a.pt b.pt --best --out best.pt", name)


@pytest.mark.filterwarnings("always::basinscope.errors.BasinscopeWarning")
def test_a_merge_among_the_checkpoints_is_not_taken_for_one():
    Path("epochs").mkdir()
    for epoch in range(3):
        torch.save(weights(epoch), f"epochs/{epoch}.pt")
    succeeds(f"{MERGE} epochs --out epochs/mean.pt")
    for out in ("epochs/mean.pt", "again.pt"):
        result = succeeds(f"{MERGE} epochs --out {out} --json")
        assert "Left out epochs/mean.pt" in result.stderr
        assert "mean.pt" not in [each["name"] for each in json.loads(result.stdout)["networks"]]
    succeeds("trajectory linear.py:plain epochs --points 2")
    assert list(bs.load("trajectory.nc").checkpoint) == ["0.pt", "1.pt", "2.pt"]


def test_a_file_that_appears_during_the_work_is_kept(monkeypatch):
    merge = bs.merge
    monkeypatch.setattr(
        bs, "merge", lambda *given, **how: shutil.copy("c.pt", "m.pt") and merge(*given, **how)
    )
    assert run(f"{MERGE} a.pt b.pt --out m.pt").exit_code == 2
    assert contents()["m.pt"] == contents()["c.pt"]


def test_weights_never_lie_beside_the_files_of_another_search(monkeypatch):
    names = ["best.pt", "best.merge.nc", "best.mergekit.yml", "best.report.html"]
    succeeds(f"{MERGE} a.pt b.pt --best --out best.pt")
    Path("best.mergekit.yml").write_text("merge_method: linear")
    is_refused(f"{MERGE} a.pt c.pt --best --out best.safetensors --overwrite", "recipe of best.pt")
    second = f"{MERGE} c.pt other.pt --best --out best.pt"

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "")

    with monkeypatch.context() as patch:
        patch.setattr(page, "_render", full_disk)
        is_refused(f"{second} --overwrite", os.strerror(errno.ENOSPC))
    with kill_points() as states:
        succeeds(f"{second} --overwrite")
    assert_never_mixed(states, names)
    assert all("best.pt" in state for state in states)

    Path("best.pt").unlink()
    succeeds(f"{MERGE} c.pt other.pt --recipe best.merge.nc --out best.pt")
    assert contents().keys() == states[-1].keys()
    for name in names[1:]:  # As a kill may leave it.
        Path(name).unlink(missing_ok=True)
    succeeds(second)
    succeeds(f"{MERGE} a.pt b.pt --out best.pt --overwrite")
    assert [name for name in names if Path(name).exists()] == ["best.pt"]


def test_a_folder_holds_one_model_at_a_time_and_keeps_other_files(monkeypatch):
    def save_pretrained(_, state, folder, *__, **___):
        (folder / "config.json").write_text(str(state["bias"]))
        save_file(dict(state), folder / "model.safetensors")

    monkeypatch.setattr("basinscope.integrations.hub.saving.save_pretrained", save_pretrained)
    earlier = ["config.json", "adapter_config.json", "model-00001-of-00002.safetensors"]
    earlier += ["model.safetensors.index.json", "tokenizer.json", "mergekit.yml"]
    Path("merged").mkdir()
    for name in [*earlier, "notes.txt"]:
        Path("merged", name).write_text("earlier")
    command = "merge linear.py:pretrained a.pt b.pt --out merged"
    is_refused(command, "--overwrite")
    with kill_points("merged") as states:
        succeeds(f"{command} --overwrite")
    assert_never_mixed(states, [*earlier, "model.safetensors"])
    assert all("config.json" in state for state in states if "model.safetensors" in state)
    visible = {name for name in states[-1] if not name.startswith(".")}
    assert visible == {"config.json", "model.safetensors", "notes.txt"}
    succeeds(command)
    save_file(weights(7), "merged/model.safetensors")  # Trained further.
    is_refused(command, "--overwrite")


def test_safetensors_keeps_extra_state():
    for name in "ab":
        extra = {"_extra_state": {"temperature": 0.25, "unit": "kelvin"}}
        torch.save(torch.load(f"{name}.pt") | extra, f"{name}.pt")
    succeeds("merge linear.py:tempered a.pt b.pt --out mean.safetensors")
    assert bs.load_weights("mean.safetensors")["_extra_state"] == extra["_extra_state"]


def test_a_measurement_replaces_only_the_same_one_unasked():
    succeeds("eigenvalues linear.py:plain a.pt --out e.nc")
    succeeds("eigenvalues linear.py:plain a.pt --out e.nc -k 2")
    is_refused("eigenvalues linear.py:plain b.pt --out e.nc", "--overwrite")
    is_refused("density linear.py:plain a.pt --out e.nc", "--overwrite")
    succeeds("density linear.py:plain a.pt --out e.nc --probes 2 --overwrite")
    assert bs.load("e.nc").attrs["kind"] == "density"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("inspect linear.py:plain a.pt", "report.html"),
        ("compare linear.py:plain a.pt b.pt", "summary.json"),
        ("learning-rate linear.py:plain --steps 40 --batch-size 8", "summary.json"),
        ("demo", "adam.pt"),
        ("demo", "demo.nc"),
        ("study shortcuts", "report.html"),
        ("study shortcuts", "summary.json"),
    ],
)
def test_no_command_replaces_a_file_that_it_finds_in_its_folder(command, name):
    Path(name).write_text("mine")
    is_refused(f"{command} --out .", name)


def test_a_diagnosis_never_lies_beside_the_report_of_another():
    model = torch.nn.Linear(4, 3)
    data = torch.ones(2, 4), torch.zeros(2, 3)
    landscape = landscape_of(bs.Objective(model, torch.nn.MSELoss(), data))

    def diagnose(leaves, overwrite):
        summary = json.dumps({"kind": "inspect", "findings": []})
        nodes = {name: xr.Dataset({"loss": len(leaves)}) for name in leaves}
        root = xr.Dataset(attrs={"kind": "inspect", "summary": summary, "plan": "{}"})
        tree = xr.DataTree.from_dict({"/": root, **nodes})
        folder = ReportFolder(Path("out"), "inspect", overwrite=overwrite)
        job = {"out": folder.for_job(), "overwrite": overwrite}
        point = {"model": landscape.point()}
        folder.write(run_job(landscape, "inspect", point, {}, lambda _: tree, **job), as_json=True)

    Path("out").mkdir()
    Path("out/surface.nc").write_text("mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "report", lambda result, path, title: path.write_text(str(result)))
        diagnose(["surface", "trace", "density"], overwrite=False)
        with kill_points("out") as states:
            diagnose(["surface", "trace"], overwrite=True)
    names = {"inspect.nc", "summary.json", "report.html", "surface-2.nc", "trace.nc"}
    assert_never_mixed(states, {*names, "density.nc"})
    assert states[-1].keys() == {*names, "surface.nc"} and states[-1]["surface.nc"] == b"mine"


@pytest.mark.parametrize("out", [Path("mean.safetensors"), Path("mean.pt")])
def test_a_merge_whose_tensors_were_changed_is_no_longer_ours(out):
    succeeds(command := f"{MERGE} a.pt b.pt --out {out}")
    succeeds(command)
    bias = bs.load_weights(out)["bias"].clone()
    out.write_bytes(out.read_bytes().replace(bias.numpy().tobytes(), (-bias).numpy().tobytes()))
    is_refused(command, "--overwrite")


@pytest.mark.filterwarnings("ignore:Left out run/mean.pt")
def test_compare_takes_a_folder_less_the_merges_in_it():
    succeeds(f"{MERGE} run --out run/mean.pt")
    printed = succeeds("compare linear.py:plain run --budget 1 --no-curve --json").stdout
    assert json.loads(printed)["checkpoints"] == ["checkpoint-1", "checkpoint-2"]
