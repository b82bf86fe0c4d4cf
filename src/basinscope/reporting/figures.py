"""Results as Matplotlib figures, and figures as SVG images for a page."""

import base64
import io
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from basinscope.errors import BasinscopeError
from basinscope.formats.results import named_results, result_of
from basinscope.reporting import style
from basinscope.reporting.kinds import nothing_to_draw, panels_of
from basinscope.reporting.named import named_panels
from basinscope.reporting.panel import Panel
from basinscope.reporting.style import plain_text
from basinscope.runtime.switches import ignoring_warnings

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


def plot(
    result: Any,
    *,
    ax: Axes | Sequence[Axes] | None = None,
    panel: int | str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    caption: bool = True,
) -> Figure:
    """Plot a loss landscape or any other result, or compare several on shared scales.

    Parameters
    ----------
    result
        A result, its file, a `Monitor` or a merge; or several, as a dict by name or a list.
        Surfaces stand side by side on one scale, curves are overlaid, and bars share an axis.
    ax
        Axes of your own, for the first panel without its caption. Surfaces side by side need one
        each. Of a panel with several rows, such as loss and accuracy, as many are drawn as fit.
    panel
        Draw only one panel: that with this index, or the first with these words in its title.
    vmin, vmax
        The values at the ends of the colour scale. By default it covers all values.
    caption
        Whether each panel has a sentence that reads its numbers, and a single one its title.

    Returns
    -------
    matplotlib.figure.Figure
        That of `ax`, or a new one that pyplot does not know of. Keep it with `figure.savefig`, or
        leave it as the last value of a notebook cell.

    Examples
    --------
    >>> around = {"first": bs.surface(objective, first, points=3)}
    >>> around["second"] = bs.surface(objective, second, points=3)
    >>> figure = bs.plot(around)
    >>> figure.get_suptitle(), figure.axes[1].get_title()
    ('Loss surface', 'second')
    """
    if isinstance(result, list | tuple):
        result = dict(enumerate(result, 1))
    if named := named_results(result, "plot"):
        panels = named_panels(named)
    else:
        result = result_of(result, "plot")
        panels = panels_of(result, in_words=True) or panels_of(result)
    if not panels:
        raise nothing_to_draw(result)
    if panel is not None or ax is not None:
        panels = [_chosen(panels, panel or 0)]
    if vmin is not None or vmax is not None:
        panels = _with_limits(panels, vmin, vmax)
    if not caption:  # Several panels still need their titles.
        panels = [replace(p, title=p.title if panels[1:] else "", reading="") for p in panels]
    with plain_text():
        return _figure_of(panels) if ax is None else _draw_in_own(panels[0], ax)


def _chosen(panels: list[Panel], choice: int | str) -> Panel:
    for index, panel in enumerate(panels):
        is_named = isinstance(choice, str) and choice.lower() in panel.title.lower()
        if is_named or choice in (index, index - len(panels)):
            return panel
    titles = ", ".join(f"{index} ({panel.title})" for index, panel in enumerate(panels))
    raise BasinscopeError(f"panel is {choice!r}, but the panels are {titles}.")


def _with_limits(panels: list[Panel], vmin: float | None, vmax: float | None) -> list[Panel]:
    """The limits hold for the first quantity in colour, and not for others beside it."""
    quantities = [panel.scale.quantity for panel in panels if panel.scale]
    if not quantities:
        raise BasinscopeError(
            "vmin and vmax limit a colour scale, and this figure has none. For an axis, use "
            "figure.axes[0].set_ylim(low, high)."
        )
    return [
        replace(panel, scale=panel.scale.between(vmin, vmax))
        if panel.scale and panel.scale.quantity == quantities[0]
        else panel
        for panel in panels
    ]


def _draw_in_own(panel: Panel, given: Any) -> Figure:
    own = list(np.ravel(given))
    if not own or not all(isinstance(axes, Axes) for axes in own):
        raise BasinscopeError(f"ax is {given!r}. Give Matplotlib axes, as `subplots` returns them.")
    if len(own) < panel.maps:
        raise BasinscopeError(
            f"ax has {len(own)} axes, and {panel.maps} maps stand side by side. Give one for each."
        )
    # Rows for which there are no axes are drawn where nobody sees them.
    unseen = style.blank_figure(style.SIZE).subplots(squeeze=False, **panel.layout).ravel()
    grid = [*own, *unseen[len(own) :]][: len(unseen)]
    for axes in own:
        axes.set_prop_cycle(color=style.COLOURS)
    panel.draw_in(*grid)
    if panel.layout.get("sharex"):
        own[: len(grid)][-1].set_xlabel(grid[-1].get_xlabel())
    for axes in own:  # They may be far smaller than ours.
        for axis, dots in zip((axes.xaxis, axes.yaxis), axes.bbox.size, strict=True):
            letters = max(round(0.9 * dots / axes.figure.dpi / style.LETTER_INCHES), 12)
            lines = axis.get_label_text().splitlines()
            axis.set_label_text("\n".join(textwrap.fill(line, letters) for line in lines))
    return own[0].figure.figure


def _figure_of(panels: list[Panel]) -> Figure:
    """Wide panels have a row each, and the others follow in up to three columns."""
    narrow = [panel for panel in panels if panel.width <= style.SIZE[0]]
    columns = 1 if len(narrow) <= 1 else 2 if len(narrow) in (2, 4) else 3
    rows = [[panel] for panel in panels if panel.width > style.SIZE[0]]
    rows += [narrow[start : start + columns] for start in range(0, len(narrow), columns)]
    heights = [max(map(_height_with_words, row)) for row in rows]
    width = max(sum(panel.width for panel in row) for row in rows)
    figure = style.blank_figure((width, sum(heights)))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08)
    if len(panels) == 1:
        _draw_with_words(panels[0], figure)
        return figure
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
    for index, row in enumerate(rows):
        for column, panel in enumerate(row):
            span = min(round(columns * panel.width / width), columns) or 1
            cell = figure.add_subfigure(grid[index, column : column + span])
            height = _height_with_words(panel)
            if (spare := heights[index] - height) > 1:  # short panels are not stretched
                cell = cell.subfigures(2, height_ratios=[height, spare], squeeze=False)[0, 0]
            _draw_with_words(panel, cell)
    return figure


def bare_figure(panel: Panel) -> Figure:
    """A panel without its words, for a page that sets them itself."""
    with plain_text():
        figure = style.blank_figure((panel.width, panel.height))
        panel.draw_on(figure)
    return figure


def svg_text(figure: Figure) -> str:
    """The figure as SVG whose text is text, so that the viewer's fonts cover every script."""
    buffer = io.StringIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "basinscope"}
    with plain_text(settings), ignoring_warnings("Glyph .* missing from"):
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _lines(panel: Panel) -> tuple[list[str], list[str]]:
    room = panel.width / style.SIZE[0]
    paragraphs = panel.reading.replace("`", "").splitlines()
    reading = [line for text in paragraphs for line in textwrap.wrap(text, round(68 * room))]
    return textwrap.wrap(panel.title, round(46 * room), max_lines=3), reading


def _height_with_words(panel: Panel) -> float:
    return panel.height + _LINE_HEIGHT * sum(map(len, _lines(panel))) + 0.3


def _draw_with_words(panel: Panel, figure: FigureBase) -> None:
    title, reading = ("\n".join(lines) for lines in _lines(panel))
    figure.set_facecolor("white")
    panel.draw_on(figure)
    left: dict[str, Any] = {"x": 0.015, "ha": "left", "parse_math": False}
    if title:
        figure.suptitle(title, color=style.INK, fontsize=12, fontweight="bold", **left)
    if reading:
        figure.supxlabel(reading, color=style.MUTED, fontsize=9.5, **left)


def data_url(figure: Figure) -> str:
    """A `data:` URL of the figure, in light and dark. As an image it can neither run nor fetch."""
    svg = svg_text(figure)
    svg = re.sub(r"<svg[^>]*>", lambda tag: tag[0] + _STYLE, svg[svg.index("<svg") :], count=1)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()
