"""Every state in which a kill could leave a folder, from one undisturbed run."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest


def contents(folder="."):
    """The bytes of each file, but for drafts and Python's caches."""
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in Path(folder).rglob("*")
        if file.is_file() and ".partial-" not in str(file) and "__pycache__" not in file.parts
    }


@contextmanager
def kill_points(folder="."):
    """The folder's contents at the start, and after each renaming and deletion in the block."""
    states = [contents(folder)]

    def watched(step):
        def run(*arguments, **options):
            step(*arguments, **options)
            if (state := contents(folder)) != states[-1]:
                states.append(state)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield states


def assert_never_mixed(states, names):
    """Of the files that differ between the two ends, no state has an old and a new one."""
    old, new = states[0], states[-1]
    changed = [name for name in names if old.get(name) != new.get(name)]
    assert len(changed) > 1
    for state in states:
        is_old = {name: state[name] == old.get(name) for name in changed if name in state}
        assert len(set(is_old.values())) < 2, is_old
