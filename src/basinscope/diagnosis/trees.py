"""The results of one diagnosis as a tree, with the verdict at its root."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import xarray as xr

from basinscope.findings.finding import Finding
from basinscope.formats.summaries import to_json
from basinscope.jobs.runner import Runner
from basinscope.objective.base_job import Job
from basinscope.objective.provenance import FORMAT_VERSION, KIND


class StageResults:
    """The results of a diagnosis so far. A job stores each, and shows it while unfinished."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.results: dict[str, xr.Dataset] = {}

    @classmethod
    @contextmanager
    def shown(cls, job: Job, kind: str) -> Iterator["StageResults"]:
        stages = cls(job)

        def view(running: xr.Dataset | None) -> xr.DataTree | None:
            results = stages.results | ({} if running is None else {"running": running})
            root = xr.Dataset(attrs={KIND: kind, "format_version": FORMAT_VERSION})
            return xr.DataTree.from_dict({"/": root, **results}) if results else None

        with job.showing(view):
            yield stages

    def measure(self, name: str, compute: Callable[[], xr.Dataset], title: str = "") -> xr.Dataset:
        result = self._job.stage(name, compute)
        self.results[name] = titled(result, title) if title else result
        self._job.preview()
        return self.results[name]


def tree_of(
    kind: str,
    results: Mapping[str, xr.Dataset],
    summary: Mapping[str, Any],
    findings: Sequence[Finding],
    runner: Runner,
    order: Sequence[str],
) -> xr.DataTree:
    """The finished tree. The leaves named in `order` come first, as they will in a report."""
    results = {**{key: results[key] for key in order if key in results}, **results}
    *findings, last = findings
    findings.append(replace(last, caveats=[*last.caveats, *_coverage(runner)]))
    attributes = {
        KIND: kind,
        "format_version": FORMAT_VERSION,
        "verdict": summary["verdict"],
        "summary": to_json({KIND: kind, **summary, "findings": findings}, indent=None),
        "plan": to_json(runner.record(), indent=None),
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **results})


def titled(result: xr.Dataset, title: str) -> xr.Dataset:
    return result.assign_attrs(title=title)


def _coverage(runner: Runner) -> list[str]:
    """What the budget, or the model, kept out of the measurements."""
    taken = [step.examples for step in runner.steps.values() if step.count]
    least, most = min(taken), max(taken)
    used = f"{least:,}" if least == most else f"between {least:,} and {most:,}"
    caveats = []
    if least < runner.available:
        caveats.append(f"The measurements used {used} of the {runner.available:,} examples.")
    if runner.left_out:
        caveats.append(f"Left out: {'; '.join(map(str, runner.left_out))}.")
    return caveats
