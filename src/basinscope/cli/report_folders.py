"""The folder of `inspect`, `compare`, `learning-rate` or `demo`: a result and what it gives."""

from collections.abc import Iterable, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

import xarray as xr

import basinscope as bs
from basinscope.cli import outputs
from basinscope.formats.atomic import real_path, replacing_together
from basinscope.formats.marks import REPORT, json_object, maker_of, result_attributes
from basinscope.formats.ownership import require_no_input, require_replaceable
from basinscope.formats.results import Result, save
from basinscope.formats.summaries import write_json
from basinscope.jobs.job import Output
from basinscope.objective.provenance import KIND


class ReportFolder:
    """Refuses at once if a file that it will write is an input, or another command's."""

    def __init__(
        self, folder: Path, command: str, *, overwrite: bool, inputs: Iterable[Path] = ()
    ) -> None:
        self.folder = folder.expanduser()
        self._stored = self.folder / f"{command}.nc"
        self._summary, self._report = self.folder / "summary.json", self.folder / "report.html"
        self._kind, self._overwrite, self._inputs = command.replace("-", "_"), overwrite, [*inputs]
        outputs.require_writable(self.folder, folder=True)
        self._check()

    def for_job(self) -> Output:
        """The `out` of the job, which tells its own earlier result from any other."""
        return Output(self._stored, self._derived())

    def require_own_result(self) -> None:
        """For a command that is no job."""
        require_replaceable(self._stored, self._is_of_this_kind, overwrite=self._overwrite)

    def write(self, result: Result, as_json: bool, title: str | None = None) -> str:
        """Put the summary, the leaves of a tree and the report beside the result."""
        from basinscope.reporting.page import report

        leaves = self._leaves(result) if isinstance(result, xr.DataTree) else {}
        summary = self._summary_of(result, leaves)
        unstored = {} if "identity" in result.attrs else {self._stored: result}
        # The summary precedes the leaves, since it is what shows them to be ours.
        files = [*unstored, self._summary, *leaves, self._report]
        with replacing_together(files, self._derived()) as drafts:
            draft_of = dict(zip(files, drafts, strict=True))
            for file, each in {**unstored, **leaves}.items():
                save(each, draft_of[file])
            write_json(summary, draft_of[self._summary])
            report(result, draft_of[self._report], title=title)
            self._check()
        return outputs.stdout_text(summary, f"Report: {self._report}", as_json)

    def _check(self) -> None:
        for file in (self._stored, self._summary, self._report):
            outputs.require_writable(file, folder=False)
            require_no_input(file, self._inputs)
        earlier = json_object(self._summary)
        is_own = earlier.get(KIND) == self._kind and "findings" in earlier
        require_replaceable(self._summary, lambda _: is_own, overwrite=self._overwrite)
        has_run = is_own or self._is_of_this_kind(self._stored)
        require_replaceable(
            self._report,
            lambda file: has_run and maker_of(file) == REPORT,
            overwrite=self._overwrite,
        )

    def _is_of_this_kind(self, file: Path) -> bool:
        return result_attributes(file).get(KIND) == self._kind

    def _derived(self) -> list[Path]:
        """What was made from the earlier result."""
        return [real_path(self._summary), *self._earlier_leaves(), real_path(self._report)]

    def _earlier_leaves(self) -> list[Path]:
        """Those that the summary lists after the whole result, and no job has since replaced."""
        names = json_object(self._summary).get("files")
        listed = names[1:] if isinstance(names, list) else []
        found = {file: result_attributes(file) for file in self.folder.glob("*.nc")}
        return [
            file
            for file, attributes in found.items()
            if file.name in listed and attributes and "identity" not in attributes
        ]

    def _leaves(self, tree: xr.DataTree) -> dict[Path, xr.Dataset]:
        """Their names are known only after the work, so one that is taken gives way to a number."""
        own, leaves = self._earlier_leaves(), {}
        for leaf in tree.leaves:
            stem = leaf.path.strip("/").replace("/", "-")
            stems = chain([stem], (f"{stem}-{number}" for number in count(2)))
            files = (self.folder / f"{each}.nc" for each in stems)
            leaves[next(f for f in files if f in own or not f.exists())] = leaf.to_dataset()
        return leaves

    def _summary_of(self, result: Result, leaves: Mapping[Path, Any]) -> dict[str, Any]:
        if isinstance(result, xr.Dataset):
            return outputs.measurement_summary(result, self._stored)
        found, files = bs.summary(result), [file.name for file in (self._stored, *leaves)]
        return {**found.figures, "findings": found.findings, "files": files}
