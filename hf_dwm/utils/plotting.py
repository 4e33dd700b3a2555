"""Matplotlib figures as images. Matplotlib is imported on first use, which takes a second."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def render_plot(draw_plot: Callable[[Axes], None]) -> Image.Image:
    """Return one chart, with a legend for the series that `draw_plot` labels."""
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.2), 130, layout="constrained")
    axes = figure.subplots()
    draw_plot(axes)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return render_figure(figure)


def render_figure(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer)
