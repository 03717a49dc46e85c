"""Samples drawn by matplotlib."""

from collections.abc import Mapping
from typing import Any

from mokosh.engine.integers import ceil_div

from ..extras import require
from ..pipeline import Pipeline
from .looks import Look, looks_of

COLUMNS = 4


def plot_sample(sample: Mapping[str, Any], pipeline: Pipeline | None = None) -> Any:
    """A pyplot figure with each key shown by its kind: image, mask, boxes, series or text.

    With a pipeline, the sample as that leaves it in training stands below.
    """
    rows = [looks_of(sample, pipeline)]
    if pipeline is not None and pipeline.ops:
        after = looks_of(pipeline.transform(sample), pipeline)
        rows.append([look._replace(key=f"{look.key}, after") for look in after])
    columns = max(1, min(COLUMNS, max(map(len, rows))))
    lines = [row[at : at + columns] for row in rows for at in range(0, len(row), columns)]
    figure = grid(max(1, len(lines)) * columns, columns, 2.6)
    for row, line in enumerate(lines):
        for axes, look in zip(figure.axes[row * columns :], line, strict=False):
            draw(axes, look, look.key)
    return figure


def pyplot() -> Any:
    return require("matplotlib.pyplot", "plots", "plotting")


def grid(count: int, columns: int, inches: float) -> Any:
    """A figure with at least `count` blank axes."""
    rows = ceil_div(count, columns)
    size = columns * inches, rows * inches * 1.1
    figure, _ = pyplot().subplots(rows, columns, figsize=size, layout="constrained")
    for axes in figure.axes:
        axes.set_axis_off()
    return figure


def literal(text: object) -> str:
    """Between two dollar signs, matplotlib would read a formula."""
    return str(text).encode(errors="replace").decode().replace("$", r"\$")


def draw(axes: Any, look: Look, title: str) -> None:
    axes.set_title(literal(title), fontsize=9)
    if look.kind in ("image", "mask"):
        height, width, _ = look.value.shape
        axes.imshow(look.value, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
        for left, top, right, bottom in () if look.boxes is None else look.boxes:
            size = right - left, bottom - top
            axes.add_patch(pyplot().Rectangle((left, top), *size, fill=False, color="gold"))
    elif look.kind == "series":
        axes.set_axis_on()
        axes.plot(look.value)
    else:
        fields = look.value.items() if look.kind == "fields" else ()
        lines = [f"{key}: {value}"[:36] for key, value in fields][:14]
        lines = lines or [
            look.value[at : at + 32] for at in range(0, min(448, len(look.value)), 32)
        ]
        axes.text(0.5, 0.5, literal("\n".join(lines)), ha="center", va="center", fontsize=9)
