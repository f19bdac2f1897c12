"""Charts as inline SVG. A point's note shows when the pointer rests on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

COLOURS = "#1f6fb4", "#d9730d", "#2a9155", "#a04db8", "#c23b3b", "#77706a"
_LEFT, _RIGHT, _TOP, _BOTTOM, _HEIGHT = 52, 14, 10, 42, 250


class Point(NamedTuple):
    x: float
    y: float
    note: str = ""
    colour: str = COLOURS[0]


@dataclass
class Axis:
    title: str
    values: Sequence[float]  # all that it must hold
    logarithmic: bool = False
    names: Sequence[str] = ()  # of the values 0, 1, 2..., where they are categories

    def __post_init__(self) -> None:
        low, high = min(map(self._warp, self.values)), max(map(self._warp, self.values))
        margin = 0.5 if self.names else 0.06 * (high - low) or 0.1
        self._low, self._high = low - margin, high + margin

    def _warp(self, value: float) -> float:
        return math.log10(value) if self.logarithmic else value

    def share(self, value: float) -> float:
        return (self._warp(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[tuple[float, str]]:
        if self.names:
            return list(enumerate(self.names))
        low, high = (10**end if self.logarithmic else end for end in (self._low, self._high))
        if self.logarithmic and high > 5 * low:
            powers = range(math.floor(self._low), math.ceil(self._high))
            marks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if len(powers) < 4 else (1,))]
        else:
            power = 10 ** math.floor(math.log10((high - low) / 5))
            step = next(digit * power for digit in (1, 2, 5, 10) if (high - low) / (digit * power) <= 7)
            marks = [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return [(mark, f"{mark:.4g}") for mark in marks if low <= mark <= high]


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    lines: Sequence[Sequence[tuple[float, float]]] = field(default_factory=list)
    width: int = 440

    def _at(self, x: float, y: float) -> tuple[float, float]:
        across, down = self.width - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
        return round(_LEFT + across * self.x.share(x), 1), round(_TOP + down * (1 - self.y.share(y)), 1)

    def __str__(self) -> str:
        floor, right, marks = _HEIGHT - _BOTTOM, self.width - _RIGHT, []
        for value, name in self.x.ticks():
            x, _ = self._at(value, self.y.values[0])
            marks.append(
                f'<path class="grid" d="M{x} {_TOP}V{floor}"/><text x="{x}" y="{floor + 15}">{escape(name)}</text>'
            )
        for value, name in self.y.ticks():
            _, y = self._at(self.x.values[0], value)
            marks.append(
                f'<path class="grid" d="M{_LEFT} {y}H{right}"/>'
                f'<text class="y" x="{_LEFT - 5}" y="{y + 4}">{name}</text>'
            )
        for point in self.points:
            x, y = self._at(point.x, point.y)
            marks.append(
                f'<circle cx="{x}" cy="{y}" r="3" fill="{point.colour}"><title>{escape(point.note)}</title></circle>'
            )
        for line in self.lines:
            marks.append('<polyline points="{}"/>'.format(" ".join("{},{}".format(*self._at(*each)) for each in line)))
        marks.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}">{escape(self.x.title)}</text>')
        marks.append(f'<text transform="translate(11 {(_TOP + floor) / 2}) rotate(-90)">{escape(self.y.title)}</text>')
        picture = f'<svg role="img" width="{self.width}" viewBox="0 0 {self.width} {_HEIGHT}">{"".join(marks)}</svg>'
        return f"<figure><figcaption>{escape(self.title)}</figcaption>{picture}</figure>"
