"""One call of `inspect` or `compare`: its stages, and their results as a tree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import xarray as xr

from basinscope.findings.finding import Finding
from basinscope.formats.summaries import to_json
from basinscope.jobs.runner import Runner
from basinscope.jobs.stages import NOT_ASKED
from basinscope.objective.landscape import Landscape
from basinscope.objective.provenance import FORMAT_VERSION, KIND
from basinscope.runtime.timing import Budget


class Diagnosis(Runner):
    """A runner whose stages leave `results`. A job stores each, and shows it while unfinished."""

    def __init__(self, kind: str, landscape: Landscape, budget: Budget, **options: Any) -> None:
        super().__init__(landscape, budget, **options)
        self.landscape, self._attributes = landscape, {KIND: kind, "format_version": FORMAT_VERSION}
        self.training = landscape.variant(batchnorm="batch", held_out=False)
        self.results: dict[str, xr.Dataset] = {}

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self, self._job.showing(self._unfinished):
            yield

    def measure(self, name: str, compute: Callable[[], xr.Dataset], title: str = "") -> xr.Dataset:
        """The leaf of that name, which is computed once."""
        if name not in self.results:
            result = self._job.stage(name, compute)
            self.results[name] = titled(result, title) if title else result
            self._job.preview()
        return self.results[name]

    def tree(
        self, summary: Mapping[str, Any], findings: Sequence[Finding], order: Sequence[str]
    ) -> xr.DataTree:
        """The finished tree. The leaves named in `order` come first, as they will in a report."""
        leaves = {key: self.results[key] for key in order if key in self.results} | self.results
        *findings, last = findings
        findings.append(replace(last, caveats=[*last.caveats, *self._coverage()]))
        summary = {KIND: self._attributes[KIND], **summary, "findings": findings}
        attributes = self._attributes | {
            "verdict": summary["verdict"],
            "summary": to_json(summary, indent=None),
            "plan": to_json(self.record(), indent=None),
        }
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **leaves})

    def _unfinished(self, running: xr.Dataset | None) -> xr.DataTree | None:
        leaves = self.results | ({} if running is None else {"running": running})
        root = xr.Dataset(attrs=self._attributes)
        return xr.DataTree.from_dict({"/": root, **leaves}) if leaves else None

    def _coverage(self) -> list[str]:
        """What the budget, or the model, kept out of the measurements."""
        taken = [step.examples for step in self.steps.values() if step.count]
        least, most = min(taken), max(taken)
        used = f"{least:,}" if least == most else f"between {least:,} and {most:,}"
        caveats = []
        if least < self.available:
            caveats.append(f"The measurements used {used} of the {self.available:,} examples.")
        if missed := [str(each) for each in self.left_out if each.reason != NOT_ASKED]:
            caveats.append(f"Left out: {'; '.join(missed)}.")
        if unasked := [each.name for each in self.left_out if each.reason == NOT_ASKED]:
            caveats.append(f"Not asked for: {', '.join(unasked)}.")
        return caveats


def titled(result: xr.Dataset, title: str) -> xr.Dataset:
    return result.assign_attrs(title=title)
