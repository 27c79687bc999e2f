"""The report's charts, as SVG."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pipeline.errors import printable

_DATA, _PADDING, _INK = "#3d7fc4", "#f0a35e", "#7d8a96"
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 8}
_STYLE |= dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK)
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "savefig.transparent": True}


def _svg(draw: Callable[[Any], object], x_label: str, y_label: str, left: float = 0.16) -> str:
    """Both axes count things, so their ticks are whole numbers."""
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # The browser has the glyphs that it lacks.
        axes, file = Figure((4.4, 2.2)).add_axes((left, 0.19, 0.96 - left, 0.77)), io.StringIO()
        for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
            axis.set(major_locator=MaxNLocator(5, integer=True, min_n_ticks=1), label_text=printable(label))
            axis.set_major_formatter("{x:,.0f}")
        draw(axes)
        axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[union-attr]
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", "<svg" + file.getvalue().partition("<svg")[2], count=2)


def histogram(values: np.ndarray) -> str:
    step = int(values.max()) // 80 + 1
    counts = np.bincount(values // step)
    return _svg(
        lambda axes: axes.stairs(counts, np.arange(len(counts) + 1) * step - 0.5, fill=True, color=_DATA),
        "length",
        "examples",
    )


def by_batch(percentages: np.ndarray) -> str:
    """Where there are too many batches to draw, each step is the mean of several."""
    edges = np.append(np.arange(0, len(percentages), len(percentages) // 200 + 1), len(percentages))
    means = np.add.reduceat(percentages, edges[:-1]) / np.diff(edges)
    return _svg(
        lambda axes: (axes.stairs(means, edges - 0.5, fill=True, color=_DATA), axes.set_ylim(0, max(means.max(), 1))),
        "batch, as stored",
        "%",
    )


def scatter(points: np.ndarray, x_label: str, y_label: str) -> str:
    """One dot for each cell of a fine grid that holds any point, so that outliers stay in sight."""
    cell = points.max(0) // [120, 60] + 1
    taken = np.zeros((121, 61), bool)
    taken[tuple((points // cell).T)] = True
    return _svg(
        lambda axes: axes.plot(*(np.argwhere(taken) * cell).T, "s", markersize=1.5, color=_DATA), x_label, y_label
    )


def mask_picture(lengths: np.ndarray, width: int, *, left: bool) -> str:
    def draw(axes: Any) -> None:
        edges, (start, stop) = np.arange(len(lengths) + 1) - 0.5, (width - lengths, width) if left else (0, lengths)
        for color, low, high in ((_PADDING, 0, width), (_DATA, start, stop)):
            axes.stairs(
                np.broadcast_to(high, len(lengths)),
                edges,
                baseline=low,
                orientation="horizontal",
                fill=True,
                color=color,
            )
        axes.set_ylim(edges[-1], edges[0])

    return _svg(draw, "position; orange is padding", "row")


def features_picture(frames: np.ndarray) -> str:
    """A spectrogram, or the envelope of a waveform."""

    def draw(axes: Any) -> None:
        if frames.shape[1] > 1:
            axes.imshow(frames.T, origin="lower", aspect="auto", cmap="magma")
        else:
            starts = np.arange(0, len(frames), len(frames) // 400 + 1)
            axes.fill_between(
                starts, *(each.reduceat(frames[:, 0], starts) for each in (np.minimum, np.maximum)), color=_DATA
            )
            axes.set_yticks([])

    return _svg(draw, "frame", "bin" if frames.shape[1] > 1 else "")


def bars(names: Sequence[str], counts: np.ndarray) -> str:
    """The seven most frequent classes and the seven rarest."""
    order = np.argsort(counts, kind="stable")
    shown = order if len(order) <= 14 else np.append(order[:7], order[-7:])
    labels = [printable(names[n] if len(names[n]) <= 26 else names[n][:25] + "…", one_line=True) for n in shown]
    what = "examples" if len(order) <= 14 else f"examples; {len(order) - 14:,} more classes lie between"
    return _svg(
        lambda axes: axes.barh(range(len(shown)), counts[shown], tick_label=labels, color=_DATA), what, "", 0.44
    )
