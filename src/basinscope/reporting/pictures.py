"""Figures as images inside a page, in the reader's light or dark theme."""

import base64
import re

from matplotlib.figure import Figure

from basinscope.reporting import style
from basinscope.reporting.figures import svg_text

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


def data_address(figure: Figure) -> str:
    """A `data:` address of the figure. As an image, it can neither run scripts nor fetch."""
    svg = svg_text(figure)
    svg = re.sub(r"<svg[^>]*>", lambda tag: tag[0] + _STYLE, svg[svg.index("<svg") :], count=1)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()
