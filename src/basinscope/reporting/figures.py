"""Results as Matplotlib figures, and figures as SVG images for a page."""

import base64
import io
import re
import textwrap
from contextlib import AbstractContextManager
from typing import Any

from matplotlib.figure import Figure, FigureBase

from basinscope.formats.results import Result, require_result
from basinscope.reporting import style
from basinscope.reporting.kinds import nothing_to_draw, panels_of
from basinscope.reporting.panel import Panel
from basinscope.runtime.switches import drawing_settings, ignoring_warnings

_LINE_HEIGHT = 0.18  # inches
_DARK = {
    "#ffffff": "#181d26",  # the colour of a card in report.css
    "#000000": "#e6e9ef",
    style.INK: "#e6e9ef",
    style.MUTED: "#98a2b3",
    style.GRID: "#2a313d",
    style.MISSING: "#3d4554",
    style.BLUE: "#4aa8e8",
    style.ORANGE: "#f5893b",
}
_RECOLOUR = "".join(
    f'[style*="{part}: {light}"]{{{part}:{dark}!important}}'
    for light, dark in _DARK.items()
    for part in ("fill", "stroke")
)
_STYLE = (
    "<style>text{font-family:system-ui,sans-serif!important}"
    f"@media (prefers-color-scheme:dark){{svg{{fill:#e6e9ef}}{_RECOLOUR}}}</style>"
)


def plot(result: Result) -> Figure:
    """Plot a loss landscape or any other result, with a one-sentence reading under each panel.

    Parameters
    ----------
    result
        The dataset of a measurement, or the tree of `inspect` or `compare`.

    Returns
    -------
    matplotlib.figure.Figure
        A figure that pyplot does not know of. Keep it with `figure.savefig`, or leave it as the
        last value of a notebook cell.

    Examples
    --------
    >>> figure = bs.plot(bs.surface(objective, points=3))
    >>> figure.get_suptitle()
    'Loss surface'
    """
    require_result(result, "plot")
    panels = panels_of(result, in_words=True) or panels_of(result)
    if not panels:
        raise nothing_to_draw(result)
    columns = 1 if len(panels) == 1 else 2 if len(panels) in (2, 4) else 3
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(map(_height_with_words, row)) for row in rows]
    with plain_text():
        figure = style.blank_figure((style.SIZE[0] * columns, sum(heights)))
        figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08)
        if len(panels) == 1:
            _draw_with_words(panels[0], figure)
            return figure
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for index, panel in enumerate(panels):
            cell = figure.add_subfigure(grid[divmod(index, columns)])
            height = _height_with_words(panel)
            if (spare := heights[index // columns] - height) > 1:  # short panels are not stretched
                cell = cell.subfigures(2, height_ratios=[height, spare], squeeze=False)[0, 0]
            _draw_with_words(panel, cell)
    return figure


def bare_figure(panel: Panel) -> Figure:
    """A panel without its words, for a page that sets them itself."""
    with plain_text():
        figure = style.blank_figure((style.SIZE[0], panel.height))
        panel.draw_on(figure)
    return figure


def svg_text(figure: Figure) -> str:
    """The figure as SVG whose text is text, so that the viewer's fonts cover every script."""
    buffer = io.StringIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "basinscope"}
    with plain_text(settings), ignoring_warnings("Glyph .* missing from"):
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def plain_text(settings: dict[str, Any] | None = None) -> AbstractContextManager[None]:
    """Set aside, for a moment, the user's settings that would hand names to TeX."""
    return drawing_settings({"text.usetex": False, "text.parse_math": True, **(settings or {})})


def _lines(panel: Panel) -> tuple[list[str], list[str]]:
    return textwrap.wrap(panel.title, 46, max_lines=3), textwrap.wrap(panel.reading, 68)


def _height_with_words(panel: Panel) -> float:
    return panel.height + _LINE_HEIGHT * sum(map(len, _lines(panel))) + 0.3


def _draw_with_words(panel: Panel, figure: FigureBase) -> None:
    title, reading = ("\n".join(lines) for lines in _lines(panel))
    figure.set_facecolor("white")
    panel.draw_on(figure)
    left: dict[str, Any] = {"x": 0.015, "ha": "left", "parse_math": False}
    figure.suptitle(title, color=style.INK, fontsize=12, fontweight="bold", **left)
    figure.supxlabel(reading, color=style.MUTED, fontsize=9.5, **left)


def data_url(figure: Figure) -> str:
    """A `data:` URL of the figure, in light and dark. As an image it can neither run nor fetch."""
    svg = svg_text(figure)
    svg = re.sub(r"<svg[^>]*>", lambda tag: tag[0] + _STYLE, svg[svg.index("<svg") :], count=1)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()
