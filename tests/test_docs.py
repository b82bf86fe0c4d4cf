"""The examples in the README and the docs run, and the docs cover what is public."""

import re
from pathlib import Path

import pytest
import torch
import typer.main

import basinscope as bs
from basinscope.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for example in examples_in(page):
            exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("name", bs.__all__)
def test_public_names_are_documented(name):
    assert getattr(bs, name).__doc__
    assert re.search(rf"`{name}\b", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_commands_and_their_flags_are_documented(name):
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    assert f"basinscope {name}" in page
    flags = [flag for p in typer.main.get_command(app).commands[name].params for flag in p.opts]
    unmentioned = [
        f for f in flags if f.startswith("--") and not re.search(rf"--(no-)?{f[2:]}\b", page)
    ]
    assert unmentioned == []
