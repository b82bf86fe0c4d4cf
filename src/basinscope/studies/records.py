"""An experiment's small record: its summary and plots, which stand in for runs that are absent."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.image import imread

from basinscope.formats.atomic import replacing_together
from basinscope.formats.summaries import write_json
from basinscope.reporting.style import blank_figure
from basinscope.studies.claims import Claim
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.runs import Run

_DPI = 100


@dataclass(frozen=True)
class Record:
    """The folder that describes the outcome of exactly these runs."""

    folder: Path
    runs: Sequence[Run]

    def write(self, outcome: Outcome, **about: Any) -> None:
        """Store the summary and its plots. Without all of them, the record counts as absent."""
        summary = about | {
            "runs": len(self.runs),
            "fingerprint": self._fingerprint(),
            "claims": [claim.summary() for claim in outcome.claims],
            "plots": [
                {"name": p.name, "title": p.title, "reading": p.reading} for p in outcome.plots
            ],
            "numbers": outcome.numbers,
        }
        files = ["summary.json", *(f"{plot.name}.png" for plot in outcome.plots)]
        with replacing_together([self.folder / name for name in files]) as (first, *pictures):
            write_json(summary, first)
            for plot, picture in zip(outcome.plots, pictures, strict=True):
                plot.figure.savefig(picture, format="png", dpi=_DPI)

    def summary(self) -> dict[str, Any] | None:
        """What was written, or None if it is absent, damaged, or from other settings."""
        try:
            summary = json.loads((self.folder / "summary.json").read_text(encoding="utf-8"))
            whole = all((self.folder / f"{plot['name']}.png").exists() for plot in summary["plots"])
            return summary if whole and summary["fingerprint"] == self._fingerprint() else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def read(self) -> Outcome | None:
        """The outcome as it was written, without its datasets."""
        summary = self.summary()
        if summary is None:
            return None
        claims = [Claim.from_summary(claim) for claim in summary["claims"]]
        plots = [self._plot(**plot) for plot in summary["plots"]]
        return Outcome(claims, plots, numbers=summary["numbers"])

    def _plot(self, name: str, title: str, reading: str) -> Plot:
        pixels = imread(self.folder / f"{name}.png")
        figure = blank_figure((pixels.shape[1] / _DPI, pixels.shape[0] / _DPI))
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(pixels)
        axes.set_axis_off()
        return Plot(name, title, figure, reading)

    def _fingerprint(self) -> str:
        keys = " ".join(sorted(run.key for run in self.runs))
        return hashlib.sha256(keys.encode()).hexdigest()[:16]
