"""Line charts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .markup import Markup, clipped, joined, number, tag

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 440, 220, 50, 10, 14, 34
COLOURS = 8
MOST_POINTS, MOST_DOTS = 400, 40  # of one line


class Line(NamedTuple):
    name: str
    points: Sequence[Sequence[float]]


class Chart(NamedTuple):
    title: str
    across: str
    lines: Sequence[Line]


def line_chart(chart: Chart) -> Markup:
    lines = [Line(name, _drawable(points)) for name, points in chart.lines]
    if not (points := [point for line in lines for point in line.points]):
        return tag("p", "Nothing yet.", class_="quiet")
    xs, ys = zip(*points, strict=True)
    first, last = min(xs), max(max(xs), min(xs) + 1)
    levels = _ticks(min(ys), max(ys))

    def x_of(value: float) -> float:
        return LEFT + float(value - first) / float(last - first) * (WIDTH - LEFT - RIGHT)

    def y_of(value: float) -> float:
        return TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (HEIGHT - TOP - BOTTOM)

    grid = "".join(f"M{LEFT} {y_of(y):.1f}H{WIDTH - RIGHT}" for y in levels)
    parts: list[Any] = [tag("path", d=grid, class_="grid")]
    parts += [tag("text", number(y), x=LEFT - 6, y=y_of(y) + 4, text_anchor="end") for y in levels]
    for x in (x for x in _ticks(first, last) if first <= x <= last and x == int(x)):
        label = f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k" if last >= 1e4 else int(x)
        parts.append(tag("text", label, x=x_of(x), y=HEIGHT - 19, text_anchor="middle"))
    parts.append(tag("text", chart.across, x=WIDTH - RIGHT, y=HEIGHT - 3, text_anchor="end"))
    for at, (name, own) in enumerate(lines):
        path = " ".join(f"{x_of(x):.1f},{y_of(y):.1f}" for x, y in own)
        dots = [
            tag(
                "circle", tag("title", f"{name}, {x:g}: {number(y)}"), cx=x_of(x), cy=y_of(y), r=2.6
            )
            for x, y in (own if len(own) <= MOST_DOTS else own[-1:])
        ]
        parts.append(tag("g", tag("polyline", points=path), dots, class_=f"line c{at % COLOURS}"))
    legend = (
        tag(
            "span", tag("i", class_=f"c{at % COLOURS}"), clipped(name, 40), " ", tag("b", number(y))
        )
        for at, (name, own) in enumerate(lines)
        for _, y in own[-1:]
    )
    box = f"0 0 {WIDTH} {HEIGHT}"
    picture = tag("svg", parts, viewBox=box, class_="chart", role="img", aria_label=chart.title)
    return joined(picture, tag("div", legend, class_="legend"))


def _drawable(points: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    finite = [point for point in points if abs(point[1]) < 1e300]
    return finite[:: -math.ceil(len(finite) / MOST_POINTS) or 1][::-1]


def _ticks(low: float, high: float) -> list[float]:
    """Up to seven round values, from `low` or less to `high` or more."""
    if high - low <= max(1e-9 * abs(high), 1e-300):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * x for x in (1, 2, 5, 10) if power * x * 5 >= high - low)
    values = (at * step for at in itertools.count(math.floor(low / step)))
    return [
        round(x, 12 - math.floor(math.log10(step)))
        for x in itertools.takewhile(lambda x: x < high + step * 0.999, values)
    ]
