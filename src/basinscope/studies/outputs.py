"""The files that a study leaves: each experiment's summary and plots, and the whole."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from basinscope.findings.finding import Finding
from basinscope.formats.atomic import remove, replacing_together
from basinscope.formats.results import save
from basinscope.formats.summaries import to_json, write_json
from basinscope.reporting.page import report
from basinscope.studies.claims import Claim, Verdict, merged
from basinscope.studies.definition import Experiment, Outcome
from basinscope.studies.planning import Plan
from basinscope.studies.records import Record
from basinscope.studies.runs import in_order
from basinscope.version import __version__

_TONES: dict[Verdict, Literal["good", "warning", "neutral"]] = {
    "reproduced": "good",
    "contradicted": "warning",
    "undecided": "neutral",
}


def write_experiment(plan: Plan, experiment: Experiment, record: Record, outcome: Outcome) -> None:
    """Write one experiment's summary, plots and datasets."""
    datasets = {plan.out / f"{experiment.name}-{n}.nc": d for n, d in outcome.datasets.items()}
    if (record.folder / "summary.json").exists() and record.summary() is None:
        # The settings have changed, and these would tell of the earlier ones after a kill.
        remove([*datasets, plan.out / "summary.json", plan.out / "report.html"])
    record.write(
        outcome,
        study=plan.study.name,
        experiment=experiment.name,
        scale=plan.scale,
        cpu_seconds=round(sum(map(plan.store.cpu_seconds, record.runs)), 1),
    )
    for file, dataset in datasets.items():
        save(dataset, file, overwrite=True)


def write_study(plan: Plan, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Write `summary.json` and `report.html` from the experiments that have ended."""
    claims = merged(claim for outcome in outcomes.values() for claim in outcome.claims)
    ended = [each for each in plan.study.experiments if each.name in outcomes]
    missing = [each.name for each in plan.study.experiments if each.name not in outcomes]
    runs = in_order(run for each in ended for run in each.runs(plan.settings))
    summary = {
        "study": plan.study.name,
        "scale": plan.scale,
        "version": __version__,
        "experiments": list(outcomes),
        "missing": missing,
        "cpu_seconds_of_stored_runs": round(sum(map(plan.store.cpu_seconds, runs)), 1),
        "claims": [claim.summary() for claim in claims],
        "settings": plan.settings,
    }
    figures = [(p.title, p.figure, p.reading) for each in outcomes.values() for p in each.plots]
    with replacing_together([plan.out / "summary.json", plan.out / "report.html"]) as drafts:
        write_json(summary, drafts[0])
        report(
            [],
            drafts[1],
            title=f"{plan.study.title} ({plan.scale} scale)",
            findings=[*_caveats(plan.scale, missing), *map(_finding, claims)],
            figures=figures,
        )
    return json.loads(to_json(summary))


def _finding(claim: Claim) -> Finding:
    is_question = claim.id[0].isalpha() and len(claim.id) == 1
    return Finding(
        topic=f"{'Question' if is_question else 'Claim'} {claim.id}",
        headline=f"{claim.verdict.capitalize()}: {claim.statement}",
        detail="\n".join([*map(str, claim.checks), claim.note]).strip(),
        tone=_TONES[claim.verdict],
    )


def _caveats(scale: str, missing: list[str]) -> list[Finding]:
    caveats = []
    if scale == "smoke":
        detail = "The smoke scale shows that the code runs. Use the cpu scale for evidence."
        caveats.append(Finding("Scale", "These runs are too small to judge by.", detail, "warning"))
    if missing:
        detail = f"Not run with these settings: {', '.join(missing)}. Verdicts may yet change."
        caveats.append(Finding("Progress", "The study is incomplete.", detail, "warning"))
    return caveats
