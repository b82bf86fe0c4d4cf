"""Bring the pages of the studies up to date with their records.

    python tools/study_pages.py [STUDY DIR]

DIR is the folder of a run. Its records are copied into docs/ first, in place of those from a
smaller scale, and so are its searches for a rate. A page's text between `<!-- NAME -->` and
`<!-- end -->` is written from the records.
"""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from basinscope.studies.claims import Claim, merged
from basinscope.studies.planning import find_study, record_of
from basinscope.studies.rates import RateSearch

DOCS = Path(__file__).parents[1] / "docs"
_NETS = ("nin", "vgg", "lstm")
# Each claim in short, its source's figure, and the experiments that test it.
CLAIMS = {
    "optimizers": {
        "1": ("Optimizers end behind barriers", "every pair", _NETS),
        "2": ("They differ as functions", "distance 0.16", _NETS),
        "3": ("SGD fits least, and tests alike", "SGD lowest", _NETS),
        "3s": ("With its dropout and rates", "", ("dropout",)),
        "4": ("Adam's basins are wider", "plots", _NETS),
        "5": ("A switch leads to another minimum", "always", ("switching",)),
        "6": ("Without batch norm, the start matters", "plots", ("batchnorm",)),
        "7": ("A bad start needs batch norm", "a plateau without", ("bad-starts",)),
        "7s": ("With its width, dropout and rate", "", ("full-width",)),
        "8": ("Heun and Ralston improve on SGD", "plots", ("runge-kutta",)),
        "8s": ("With its dropout and rate", "", ("heun-with-dropout",)),
        "a": ("A better probe helps Adam", "", ("probes",)),
        "b": ("Sharper minima generalise worse", "", ("generalisation",)),
        "c": ("Claims 1 and 2 hold on other tasks", "", ("other-tasks",)),
        "d": ("Short trials match a grid search", "", ("advice",)),
        "e": ("The optimizer makes the barrier", "", ("end-points",)),
        "f": ("Runge-Kutta wins at full batch", "", ("regimes",)),
        "g": ("It wins on stiff losses", "", ("regimes",)),
        "h": ("Control mends a rate too high", "", ("regimes",)),
        "i": ("Control mends a rate too low", "", ("regimes",)),
    },
    "shortcuts": {
        "1": ("Depth leaves the condition number alone", "constant", ("conditioning",)),
        "2": ("2-shortcuts keep a lower condition number and index", "both lower", ("dynamics",)),
        "2s": ("The index, counted by sign alone", "", ("signs",)),
        "3": ("They train at any depth, at higher rates", "higher", ("trainability",)),
        "3s": ("The rates, with ReLU in the same places", "", ("same-units",)),
        "4": ("3-shortcuts stall, and 1-shortcuts are plain", "no progress", ("lengths",)),
        "4s": ("The stall, from nearer to zero", "", ("nearer",)),
        "5": ("The learned weights shrink with depth", "falling", ("norms",)),
        "a": ("Any activation learns in any position", "", ("activations",)),
        "b": ("tanh and the identity part after leaving zero", "", ("tanh",)),
        "c": ("It survives convolution and pooling", "", ("pooling",)),
        "d": ("Lower training error brings lower test error", "", ("generalisation",)),
        "e": ("Escape takes ε^−(n−2) steps", "", ("escape",)),
    },
    "replications": {
        "edge": ("Sharpness stays just above 2/η", "just above 1", ("edge",)),
        "rebasin": ("Five networks merge into a better one", "0.0727", ("rebasin",)),
        "repair": ("Repair restores the accuracy half way", "0.95", ("repair",)),
        "outliers": ("One outlier for each class", "about 1", ("outliers",)),
    },
}


@dataclass(frozen=True)
class Page:
    study: str

    @property
    def path(self):
        return DOCS / f"study-{self.study}.md"

    @property
    def folder(self):
        return DOCS / "studies" / self.study

    @property
    def scales(self):
        """The largest first."""
        return [scale for scale in reversed(find_study(self.study).scales) if scale != "smoke"]

    def records(self, scale, folder):
        study = find_study(self.study)
        return {e.name: record_of(e, study.scales[scale], folder) for e in study.experiments}

    @cached_property
    def summaries(self):
        """By scale, and then by experiment."""
        folders = {s: self.folder / s for s in self.scales if (self.folder / s).exists()}
        return {
            scale: {n: found for n, r in self.records(scale, at).items() if (found := r.summary())}
            for scale, at in folders.items()
        }

    def _experiments(self, name):
        return CLAIMS[self.study][name][2]

    def claims(self, name):
        """The claim at each scale at which it was measured."""
        for scale, summaries in self.summaries.items():
            found = filter(None, map(summaries.get, self._experiments(name)))
            entries = [entry for each in found for entry in each["claims"] if entry["id"] == name]
            for claim in merged(map(Claim.from_summary, entries)):
                yield scale, claim

    def verdict(self, scale, claim):
        missing = [
            each for each in self._experiments(claim.id) if each not in self.summaries[scale]
        ]
        return claim.verdict + (f", without {' and '.join(missing)}" if missing else "")

    def section(self, name):
        lines = []
        for scale, claim in self.claims(name):
            lines += ["", f"**Verdict at the `{scale}` scale: {self.verdict(scale, claim)}.**", ""]
            lines += ["| Check | Ours [95% interval] | Rule | Result |", "|---|---|---|---|"]
            for check in claim.checks:
                reason = f" ({check.reason})" if check.reason else ""
                lines.append(
                    f"| {check.what} | {check.estimate} | {check.rule} | {check.verdict}{reason} |"
                )
            lines += self._plots(name, scale)
        return lines[1:] or ["**Not measured.**"]

    def _plots(self, name, scale):
        """An experiment's plots stand under the first claim that it tests."""
        for experiment in filter(self.summaries[scale].get, self._experiments(name)):
            first = next(n for n in CLAIMS[self.study] if experiment in self._experiments(n))
            for plot in self.summaries[scale][experiment]["plots"] if name == first else ():
                path = f"studies/{self.study}/{scale}/experiments/{experiment}/{plot['name']}.png"
                yield from ["", f"![{plot['title']}]({path})", "", plot["reading"]]

    def overview(self):
        """Ours is the first check that has the claim's verdict."""
        lines = [
            "| | Claim | Published | Ours [95% interval] | Scale | Verdict |",
            "|---" * 6 + "|",
        ]
        for name, (short, published, _) in CLAIMS[self.study].items():
            ours = "| | not measured"
            for scale, claim in islice(self.claims(name), 1):
                check = next(each for each in claim.checks if each.verdict == claim.verdict)
                ours = f"{check.what}: {check.estimate} | `{scale}` | {self.verdict(scale, claim)}"
            lines.append(f"| {name} | {short} | {published} | {ours} |")
        return lines

    def updated(self):
        def fill(match):
            lines = self.overview() if match[1] == "overview" else self.section(match[1])
            return "\n".join([f"<!-- {match[1]} -->", "", *lines, "", "<!-- end -->"])

        text = self.path.read_text(encoding="utf-8")
        return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)

    def copy_records(self, source):
        scale = json.loads((source / "summary.json").read_text(encoding="utf-8"))["scale"]
        for name, record in self.records(scale, source).items():
            if record.summary():
                for other in self.scales[self.scales.index(scale) :]:
                    shutil.rmtree(self.folder / other / "experiments" / name, ignore_errors=True)
                shutil.copytree(record.folder, self.folder / scale / "experiments" / name)
                print(f"Copied the record of {name}.")
        for key in self.searches(scale):
            if (source / "runs" / key / "result.nc").exists():
                shutil.copytree(
                    source / "runs" / key,
                    self.folder / scale / "runs" / key,
                    ignore=shutil.ignore_patterns(".*"),
                    dirs_exist_ok=True,
                )

    def searches(self, scale):
        """The searches for a rate that are worth keeping: those that stand in for whole runs."""
        runs = (run for each in self.records(scale, self.folder).values() for run in each.runs)
        return {run.key for run in runs if isinstance(run, RateSearch) and any(run.needs())}


if __name__ == "__main__":
    if sys.argv[1:]:
        Page(sys.argv[1]).copy_records(Path(sys.argv[2]))
    for page in map(Page, CLAIMS):
        page.path.write_text(page.updated(), encoding="utf-8")
