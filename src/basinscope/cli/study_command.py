"""`basinscope study`: repeat a paper's experiments and judge its claims."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from basinscope.cli import options


def study(
    name: Annotated[str, typer.Argument(help="optimizers, shortcuts or replications.")],
    scale: Annotated[
        str,
        typer.Option(help="smoke (a minute or two), cpu, long (hours) or paper (for a GPU)."),
    ] = "smoke",
    out: Annotated[
        Path | None,
        typer.Option(help="Folder for runs and results.", show_default="study-NAME-SCALE"),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="TOML file that overrides settings.")] = None,
    experiment: Annotated[
        list[str] | None, typer.Option(help="Run only this experiment. May be repeated.")
    ] = None,
    overwrite: options.Replace = False,
    ray: options.Ray = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would cost, and stop.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary, or the plan, as JSON.")
    ] = False,
) -> None:
    """Repeat a paper's experiments and judge its claims. The same command resumes."""
    out = out or Path(f"study-{name}-{scale}")
    chosen = experiment or ()
    if dry_run:
        from basinscope.studies.planning import plan_study

        plan = plan_study(name, scale=scale, out=out, config=config, experiments=chosen)
        typer.echo(json.dumps(plan.summary(), indent=1) if as_json else str(plan))
        return

    from basinscope.studies.runner import run_study

    summary = run_study(
        name, scale=scale, out=out, config=config, experiments=chosen, ray=ray, overwrite=overwrite
    )
    typer.echo(json.dumps(summary, indent=1) if as_json else _verdicts(summary, out))


def _verdicts(summary: dict[str, Any], out: Path) -> str:
    width = max([2, *(len(claim["id"]) for claim in summary["claims"])])
    lines = [
        f"{claim['id']:>{width}}  {claim['verdict']:<12}  {claim['statement']}"
        for claim in summary["claims"]
    ]
    if summary["missing"]:
        lines.append(f"Not run yet: {', '.join(summary['missing'])}")
    return "\n".join([*lines, f"Report: {out / 'report.html'}"])
