"""Small SVG charts. Every label is escaped here."""

from collections.abc import Sequence
from html import escape

import numpy as np

from pipeline.errors import printable

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 440, 220, 58, 36, 10
_PLOT_WIDTH, _PLOT_HEIGHT = _WIDTH - _LEFT - 2 * _MARGIN, _HEIGHT - _BOTTOM - _MARGIN


def text(value: object) -> str:
    return escape(printable(str(value), one_line=True))


def _figure(title: str, body: str) -> str:
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{body}</svg>'
    return f"<figure><figcaption>{text(title)}</figcaption>{picture}</figure>"


def _ticks(top: float) -> np.ndarray:
    magnitude = 10 ** np.floor(np.log10(top / 4))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 5 >= top)
    return np.arange(0, top * 1.0001, step)


def _plot(title: str, marks: str, x_top: float, y_top: float, x_label: str, y_label: str) -> str:
    """`marks` are drawn in data units, from the bottom left."""
    x_scale, y_scale, base = _PLOT_WIDTH / x_top, _PLOT_HEIGHT / y_top, _HEIGHT - _BOTTOM
    body = "".join(
        f'<path class="grid" d="M{_LEFT} {base - y * y_scale:.1f}h{_PLOT_WIDTH}"/>'
        f'<text x="{_LEFT - 5}" y="{base - y * y_scale + 3:.1f}" text-anchor="end">{y:,.6g}</text>'
        for y in _ticks(y_top)
    )
    body += "".join(
        f'<text x="{_LEFT + x * x_scale:.1f}" y="{base + 14}" text-anchor="middle">{x:,.6g}</text>'
        for x in _ticks(x_top)
    )
    body += f'<text x="{_LEFT + _PLOT_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">{text(x_label)}</text>'
    upright = f"translate(10 {_MARGIN + _PLOT_HEIGHT / 2}) rotate(-90)"
    body += f'<text transform="{upright}" text-anchor="middle">{text(y_label)}</text>'
    return _figure(title, f'{body}<g transform="translate({_LEFT} {base}) scale({x_scale:g} {-y_scale:g})">{marks}</g>')


def _columns(heights: np.ndarray, step: float) -> str:
    boxes = (
        f"M{number * step:g} 0h{step * 0.92:g}V{height:g}h{-step * 0.92:g}z" for number, height in enumerate(heights)
    )
    return f'<path class="data" d="{"".join(boxes)}"/>'


def histogram(title: str, values: np.ndarray, x_label: str) -> str:
    step = int(values.max()) // 80 + 1
    counts = np.bincount(values // step)
    return _plot(title, _columns(counts, step), len(counts) * step, counts.max(), x_label, "examples")


def series(title: str, values: np.ndarray, x_label: str, y_label: str) -> str:
    """Where there are too many values to draw, each column is the mean of several."""
    step = len(values) // 200 + 1
    starts = np.arange(0, len(values), step)
    means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return _plot(title, _columns(means, step), len(means) * step, max(means.max(), 1.0), x_label, y_label)


def scatter(title: str, points: np.ndarray, x_label: str, y_label: str) -> str:
    """One dot for each cell of a fine grid that holds any point, so that outliers stay in sight."""
    x_top, y_top = np.maximum(points.max(0), 1).tolist()
    grid = np.minimum([x_top, y_top], [120, 60])
    cell = np.array([x_top, y_top]) / grid
    cells = np.zeros(grid + 1, bool)
    cells[tuple(np.rint(points / cell).astype(int).T)] = True
    corners, (width, height) = (np.argwhere(cells) - 0.4) * cell, 0.8 * cell
    dots = "".join(f"M{x:.4g} {y:.4g}h{width:.4g}v{height:.4g}h{-width:.4g}z" for x, y in corners.tolist())
    return _plot(title, f'<path class="data" d="{dots}"/>', x_top, y_top, x_label, y_label)


def mask_picture(title: str, lengths: np.ndarray, width: int, *, left: bool) -> str:
    rows = "".join(
        f"M{width - length if left else 0} {row}h{length}v1h{-length}z"
        for row, length in enumerate(lengths[::-1].tolist())
    )
    marks = f'<path class="padding" d="M0 0H{width}V{len(lengths)}H0z"/><path class="data" d="{rows}"/>'
    return _plot(title, marks, max(width, 1), len(lengths), "position; orange is padding", "row")


def bars(title: str, names: Sequence[str], counts: np.ndarray, most: int = 14) -> str:
    """The most frequent and the rarest."""
    order = np.argsort(-counts, kind="stable").tolist()
    shown = order if len(order) <= most else [*order[: most // 2], None, *order[-(most // 2) :]]
    body = ""
    for place, number in enumerate(shown):
        y = 14 * place + 14
        if number is None:
            body += f'<text x="175" y="{y}">{len(order) - len(shown) + 1} more classes</text>'
            continue
        length = 205 * counts[number] / max(counts.max(), 1)
        label = names[number] if len(names[number]) <= 28 else names[number][:27] + "…"
        body += f'<text x="170" y="{y}" text-anchor="end">{text(label)}</text>'
        body += f'<path class="data" d="M175 {y - 9}h{length:.1f}v11H175z"/>'
        body += f'<text x="{180 + length:.1f}" y="{y}">{counts[number]:,}</text>'
    return _figure(title, body)
