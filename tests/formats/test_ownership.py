"""A call replaces its own earlier file, another's only on request, and an input never."""

import shutil
from pathlib import Path

import h5py
import pytest
import torch

import basinscope as bs
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.directions import read_directions
from tests.cases import CASES
from tests.kill_points import assert_never_mixed, contents, kill_points


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def objective():
    return CASES["mlp"]().objective()


@pytest.fixture(scope="module")
def surface(objective):
    return bs.surface(objective, points=2)


def is_refused(call, words):
    before = contents()
    with pytest.raises(bs.BasinscopeError, match=words):
        call()
    assert contents() == before


@pytest.mark.parametrize("suffix", ["nc", "html", "csv", "png", "svg", "pdf", "h5", "vtp"])
def test_a_writer_replaces_its_own_file_and_no_other(suffix, surface):
    write, path = {"nc": bs.save, "html": bs.report}.get(suffix, bs.export), f"file.{suffix}"
    torch.save({"weight": torch.ones(2)}, path)
    is_refused(lambda: write(surface, path), "overwrite=True")
    write(surface, path, overwrite=True)
    first = contents()[path]
    write(surface.assign(loss=surface.loss**2), path)
    assert contents()[path] != first


@pytest.mark.parametrize("write", [bs.report, bs.export])
def test_a_result_is_not_replaced_by_what_is_made_from_it(write, surface):
    bs.export(surface, "surface.h5")
    Path("link.h5").hardlink_to("surface.h5")
    is_refused(lambda: write("surface.h5", "link.h5", overwrite=True), "an input")


def test_save_spares_a_job_of_another_kind(objective):
    stored = bs.surface(objective, points=2, out="surface.nc")
    bs.save(stored, "surface.nc")
    is_refused(lambda: bs.save(objective.evaluate(), "surface.nc"), "overwrite=True")


@pytest.mark.parametrize("name", ["model.pt", "model.nc"])
@pytest.mark.parametrize("option", ["out", "save_directions"])
def test_a_job_never_replaces_its_checkpoint(objective, name, option):
    torch.save(objective.model.state_dict(), name)
    options = {"points": 2, "overwrite": True, option: name}
    is_refused(lambda: bs.surface(objective, name, **options), "may be an input")


def test_a_job_clears_only_its_own_files_from_its_folder(objective):
    Path("surface.nc.resume/old").mkdir(parents=True)
    torch.save(objective.model.state_dict(), checkpoint := "surface.nc.resume/model.pt")
    bs.surface(objective, checkpoint, points=2, out="surface.nc", overwrite=True)
    assert contents().keys() == {"surface.nc", checkpoint}


def test_directions_are_those_of_the_surface_beside_them(objective):
    def measure(**options):
        bs.surface(objective, **{"points": 2, "out": "s.nc", "save_directions": "d.h5"} | options)

    measure(save_directions=None)
    measure()  # The job is complete, and the directions are still wanted.
    with h5py.File("d.h5") as ours, h5py.File("theirs.h5", "w") as theirs:
        for group in ours:
            ours.copy(group, theirs)
    measure(out=None, save_directions=shutil.copy("theirs.h5", "same.h5"))  # Nothing is lost.
    is_refused(lambda: measure(seed=1), "seed was 0")
    is_refused(lambda: measure(save_directions="s.nc", overwrite=True), "its own file")
    is_refused(lambda: measure(directions="d.h5", overwrite=True), "an input")
    is_refused(lambda: measure(out=None, seed=1, save_directions="theirs.h5"), "overwrite=True")
    with kill_points() as states:
        measure(seed=1, overwrite=True)
    assert_never_mixed(states, ["s.nc", "d.h5"])
    again = bs.surface(objective, points=2, directions=read_directions("d.h5", objective.model))
    assert again.loss.values == pytest.approx(bs.load("s.nc").loss.values)


def test_a_new_monitor_never_shares_its_folder_with_the_earlier_run(objective):
    def monitor(lr, **options):
        optimizer = torch.optim.SGD(objective.model.parameters(), lr=lr)
        return bs.Monitor(objective, optimizer, every=1, out="run", alarms=False, **options)

    monitor(0.1).step()
    with kill_points("run") as states:
        monitor(0.2, overwrite=True)
    assert_never_mixed(states, ["monitor.nc", "checkpoints/step-000000001.safetensors"])
    Path("run/monitor.nc").unlink()
    is_refused(lambda: monitor(0.1, start_step=5), "no monitor's record")


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_every_entry_of_a_state_dict_reads_back(name):
    tied = torch.arange(6.0).reshape(2, 3)
    state = {"embed": tied, "head": tied, "turned": tied.T, "wide": tied.to(torch.complex128)}
    state["layer._extra_state"] = {"scale": torch.ones(2), "steps": 3, "name": ("a", None)}
    save_weights(state, Path(name))
    loaded = bs.load_weights(name)
    assert loaded["layer._extra_state"].pop("name") == state["layer._extra_state"].pop("name")
    torch.testing.assert_close(loaded, state)


def test_a_table_that_was_edited_is_no_longer_ours(surface):
    bs.export(surface, table := Path("surface.csv"))
    table.write_bytes(table.read_bytes().replace(b"1", b"2"))
    is_refused(lambda: bs.export(surface, table), "overwrite=True")
