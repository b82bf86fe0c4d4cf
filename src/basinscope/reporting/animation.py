"""A trajectory as a GIF, in which the paths grow over the surface."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from basinscope.errors import BasinscopeError
from basinscope.reporting.maps import PATH
from basinscope.reporting.style import plain_text

_MOST_FRAMES = 80
_DURATION, _PAUSE = 4000, 1500  # milliseconds


def write_animation(figure: Figure, path: Path, comment: str) -> None:
    """A frame for each checkpoint. A shorter run ends sooner."""
    lines = {line: line.get_xydata() for line in figure.findobj(Line2D) if line.get_gid() == PATH}
    if not lines:
        raise BasinscopeError("A .gif shows the paths of a trajectory, and this result has none.")
    canvas: Any = figure.canvas
    for line in lines:
        line.set_animated(True)
    with plain_text():
        canvas.draw()
    surface, frames = canvas.copy_from_bbox(figure.bbox), []
    longest = max(len(np.asarray(points)) for points in lines.values())
    count = min(longest, _MOST_FRAMES)
    for shown in np.linspace(1, longest, count).round().astype(int):
        canvas.restore_region(surface)
        for line, points in lines.items():
            x, y = np.transpose(points)
            line.set_data(x[:shown], y[:shown])
            figure.draw_artist(line)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    palette = frames[-1].quantize()  # One for all frames, or the surface would flicker.
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    times = [_DURATION // count] * (count - 1) + [_PAUSE]
    first.save(
        path, "GIF", save_all=True, append_images=others, duration=times, loop=0, comment=comment
    )
