"""Archives, and the folders of `torch.distributed.checkpoint`."""

import dataclasses
import gzip
import os
import pickle
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import basinscope as bs
from basinscope.curvature.preconditioners import Preconditioner
from basinscope.weights.checkpoints import load_optimizer_state
from tests.cases import CASES
from tests.weights.test_checkpoints import adam_state, assert_same
from tests.weights.test_pickles import Calls

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"fc.weight": torch.arange(12.0).view(4, 3), "count": torch.tensor(2)}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_of_any_name(kind, tmp_path):
    (folder := tmp_path / "packed/run/checkpoint-5").mkdir(parents=True)
    (folder / "config.yaml").write_text("width: 3")
    (folder / "._model.safetensors").write_text("What macOS adds.")
    save_file(STATE, folder / "weights.safetensors")
    torch.save(adam_state(), folder / "optimizer.pt")
    path = tmp_path / "model.nemo"
    shutil.move(shutil.make_archive(tmp_path / "archive", kind, tmp_path / "packed"), path)
    assert_same(bs.load_weights(path), STATE)
    assert "betas" in load_optimizer_state(path)["param_groups"][0]
    path.write_bytes(path.read_bytes()[: 3000 if kind == "tar" else -30])
    with pytest.raises(bs.BasinscopeError, match=r"model\.nemo"):
        bs.load_weights(path)


def test_a_compressed_file_and_the_limit_on_its_size(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "run.pth.tar")
    (tmp_path / "run.gz").write_bytes(gzip.compress((tmp_path / "run.pth.tar").read_bytes()))
    for name in ("run.pth.tar", "run.gz"):
        assert_same(bs.load_weights(tmp_path / name), STATE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(bs.BasinscopeError, match="unpacks to more than"):
        bs.load_weights(tmp_path / "run.gz")


def test_an_archive_with_two_checkpoints_names_them(tmp_path):
    torch.save(STATE, tmp_path / "one.pt")
    with zipfile.ZipFile(tmp_path / "runs.zip", "w") as archive:
        for name in ("a/model.pt", "b/c/last.ckpt"):
            archive.write(tmp_path / "one.pt", name)
    with pytest.raises(bs.BasinscopeError, match=r"runs\.zip holds several checkpoints \(a.model"):
        bs.load_weights(tmp_path / "runs.zip")


def test_an_archive_writes_nothing_outside_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    torch.save(STATE, tmp_path / "one.pt")
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(tmp_path / "one.pt", "../escaped.pt")
    with pytest.raises(bs.BasinscopeError, match="lies outside"):
        bs.load_weights(tmp_path / "run.tar")
    assert {path.name for path in tmp_path.iterdir()} == {"one.pt", "run.tar"}


@pytest.mark.parametrize("by_name", [True, False])
def test_a_distributed_checkpoint_with_its_optimizer(by_name, tmp_path):
    case = CASES["mlp"]()
    optimizer = torch.optim.Adam(case.model.parameters())
    for parameter in case.model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    saved = get_optimizer_state_dict(case.model, optimizer) if by_name else optimizer.state_dict()
    app = {"model": case.model.state_dict(), "optim": saved, "step": 3}
    dcp.save({"app": app}, checkpoint_id=tmp_path)
    for path in (tmp_path, tmp_path / "__0_0.distcp"):
        assert_same(bs.load_weights(path), case.model.state_dict())
    roots = Preconditioner(tmp_path, case.model).roots()
    assert_same(roots, Preconditioner(optimizer, case.model).roots())


def test_chunks_from_two_ranks_are_joined_and_nothing_runs(tmp_path):
    weight, marker = STATE["fc.weight"], tmp_path / "ran"
    halves = {"w": weight[:, :1].clone(), "right": weight[:, 1:].clone()}
    dcp.save(halves | {"x": Calls(os.mkdir, str(marker))}, checkpoint_id=tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    del metadata.state_dict_metadata["right"]
    metadata.state_dict_metadata["w"].size = weight.shape
    metadata.storage_meta = Calls(os.mkdir, str(marker))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(bs.BasinscopeError, match="lacks a part of w"):
        bs.load_weights(tmp_path)

    right = metadata.storage_data.pop(MetadataIndex("right", (0, 0)))
    right = dataclasses.replace(right, relative_path="__1_0.distcp")
    metadata.storage_data[MetadataIndex("w", (0, 1))] = right
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(bs.BasinscopeError, match=r"__1_0\.distcp does not exist"):
        bs.load_weights(tmp_path)
    shutil.copy(tmp_path / "__0_0.distcp", tmp_path / "__1_0.distcp")
    assert_same(bs.load_weights(tmp_path), {"w": weight})
    assert not marker.exists()
