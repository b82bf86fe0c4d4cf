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
from pathlib import Path

from basinscope.studies.claims import Claim, merged
from basinscope.studies.planning import find_study, record_of
from basinscope.studies.rates import RateSearch

DOCS = Path(__file__).parents[1] / "docs"
_NETS = ("nin", "vgg", "lstm")
# Each claim in short, and the experiments that test it.
CLAIMS = {
    "optimizers": {
        "1": ("Optimizers end behind barriers", _NETS),
        "2": ("They differ as functions", _NETS),
        "3": ("SGD fits least, and tests alike", _NETS),
        "3s": ("Claim 3 with the paper's dropout and rates", ("dropout",)),
        "4": ("Adam's basins are wider", _NETS),
        "5": ("A switch leads to another minimum", ("switching",)),
        "6": ("Without batch norm, the start matters", ("batchnorm",)),
        "7": ("A bad start needs batch norm", ("bad-starts",)),
        "7s": ("Claim 7 with the paper's width, dropout and rate", ("full-width",)),
        "8": ("Heun and Ralston improve on SGD", ("runge-kutta",)),
        "8s": ("Claim 8 with the paper's dropout and rate", ("heun-with-dropout",)),
        "a": ("A better probe helps Adam", ("probes",)),
        "b": ("Sharper minima generalise worse", ("generalisation",)),
        "c": ("Claims 1 and 2 hold on other tasks", ("other-tasks",)),
        "d": ("Short trials match a grid search", ("advice",)),
        "e": ("The optimizer makes the barrier", ("end-points",)),
        "f": ("Runge-Kutta wins at full batch", ("regimes",)),
        "g": ("Runge-Kutta wins on stiff losses", ("regimes",)),
        "h": ("Step-size control mends a rate too high", ("regimes",)),
        "i": ("Step-size control mends a rate too low", ("regimes",)),
    },
    "shortcuts": {
        "1": ("Depth leaves the condition number alone", ("conditioning",)),
        "2": ("2-shortcuts keep a lower condition number and index", ("dynamics",)),
        "2s": ("Claim 2 with the index counted by sign", ("signs",)),
        "3": ("They train at any depth, at higher rates", ("trainability",)),
        "3s": ("Claim 3 with ReLU in the same places", ("same-units",)),
        "4": ("3-shortcuts stall, and 1-shortcuts are plain", ("lengths",)),
        "4s": ("Claim 4 from nearer to zero", ("nearer",)),
        "5": ("The learned weights shrink with depth", ("norms",)),
        "a": ("Any activation learns in any position", ("activations",)),
        "b": ("tanh and the identity part after leaving zero", ("tanh",)),
        "c": ("Claim 1 survives convolution and pooling", ("pooling",)),
        "d": ("Lower training error brings lower test error", ("generalisation",)),
        "e": ("Escape takes ε^−(n−2) steps", ("escape",)),
    },
    "replications": {
        "edge": ("Sharpness stays just above 2/η", ("edge",)),
        "rebasin": ("Five networks merge into a better one", ("rebasin",)),
        "repair": ("Repair restores the accuracy half way", ("repair",)),
        "outliers": ("One outlier for each class", ("outliers",)),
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
        return CLAIMS[self.study][name][1]

    def claim(self, name):
        """The largest scale at which the claim was measured, and the claim there."""
        for scale, summaries in self.summaries.items():
            found = filter(None, map(summaries.get, self._experiments(name)))
            entries = [entry for each in found for entry in each["claims"] if entry["id"] == name]
            for claim in merged(map(Claim.from_summary, entries)):
                return scale, claim
        return None, None

    def verdict(self, name):
        scale, claim = self.claim(name)
        if claim is None:
            return "not measured"
        run = [each for each in self._experiments(name) if each in self.summaries[scale]]
        if len(run) < len(self._experiments(name)):
            return f"{claim.verdict} for {' and '.join(run).upper()} (`{scale}`)"
        return f"{claim.verdict} (`{scale}`)"

    def section(self, name):
        scale, claim = self.claim(name)
        if claim is None:
            return ["Not measured."]
        lines = ["| Check | Ours | Rule | Result |", "|---|---|---|---|"]
        lines += [f"| {c.what} | {c.estimate} | {c.rule} | {c.verdict} |" for c in claim.checks]
        if reasons := dict.fromkeys(check.reason for check in claim.checks if check.reason):
            lines += ["", f"Undecided because {' and '.join(reasons)}."]
        return [*lines, *self._plots(name, scale)]

    def _plots(self, name, scale):
        """An experiment's plots stand under the first claim that it tests."""
        for experiment in filter(self.summaries[scale].get, self._experiments(name)):
            first = next(n for n in CLAIMS[self.study] if experiment in self._experiments(n))
            for plot in self.summaries[scale][experiment]["plots"] if name == first else ():
                path = f"studies/{self.study}/{scale}/experiments/{experiment}/{plot['name']}.png"
                yield from ["", f"![{plot['title']}]({path})", "", plot["reading"]]

    def overview(self):
        claims = CLAIMS[self.study].items()
        rows = [f"| {name}: {short} | {self.verdict(name)} |" for name, (short, _) in claims]
        return ["| Claim | Verdict (scale) |", "|---|---|", *rows]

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
