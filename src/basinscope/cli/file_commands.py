"""The commands that turn files into another file."""

from pathlib import Path
from typing import Annotated

import typer

import basinscope as bs
from basinscope.cli import options, outputs
from basinscope.errors import BasinscopeError


def report(
    results: Annotated[list[Path], typer.Argument(metavar="RESULT...", help=".nc or .h5 files.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    title: Annotated[str | None, typer.Option(help="The page's heading.")] = None,
    overwrite: options.Replace = False,
) -> None:
    """One offline HTML page from saved results."""
    outputs.require_writable(out, folder=False)
    if out.suffix.lower() not in (".html", ".htm"):
        raise BasinscopeError(f"--out is {out}, but a report is an .html file.")
    bs.report(results, out, title=title, overwrite=overwrite)
    typer.echo(f"Report: {out}")


def export(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="A .nc or .h5 file.")],
    out: Annotated[Path, typer.Option(help="By suffix: csv, png, svg, pdf, vtp or h5.")],
    maximum: Annotated[
        float | None, typer.Option("--max", help="Clip a .vtp at this loss.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Give a .vtp heights ln(loss + 0.1).")] = False,
    overwrite: options.Replace = False,
) -> None:
    """A saved result as a table, a picture or another tool's file."""
    outputs.require_writable(out, folder=False)
    bs.export(result, out, maximum=maximum, log=log, overwrite=overwrite)
    typer.echo(f"Saved: {out}")
