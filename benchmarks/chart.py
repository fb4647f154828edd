"""Draw the results of `run.py --json` as bars of speed over eager.

python chart.py HEADING RESULTS.json [HEADING RESULTS.json ...] > ../docs/performance.svg
"""

from __future__ import annotations

import html
import json
import math
import sys
from pathlib import Path

COLOURS = {"inductor": "#9aa5b1", "thunder": "#2563eb"}
LEFT, TOP, ROW, DOUBLING = 190, 50, 26, 100  # pixels


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(content)}</text>'


def draw(speeds: dict[str, dict[str, float]]) -> str:
    """The scale is logarithmic, and bars start at eager's speed. A row with no speeds is a heading."""
    doublings = [math.log2(speed) for row in speeds.values() for speed in row.values()]
    ticks = range(min(math.floor(min(doublings)), 0), math.ceil(max(doublings)) + 1)
    origin = LEFT - ticks[0] * DOUBLING
    width, height = origin + ticks[-1] * DOUBLING + 50, TOP + ROW * len(speeds) + 10
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', text(10, 18, "Speed over eager")]
    for number, (compiler, colour) in enumerate(COLOURS.items()):
        x = LEFT + 100 * number
        parts += [f'<rect x="{x}" y="9" width="10" height="10" fill="{colour}"/>', text(x + 15, 18, compiler)]
    for tick in ticks:
        x = origin + tick * DOUBLING
        parts += [
            f'<path d="M{x} {TOP - 6}V{height - 10}" stroke="#ddd"/>',
            text(x, TOP - 10, f"{2**tick:g}x", "middle"),
        ]
    for row, (name, results) in enumerate(speeds.items()):
        if not results:
            parts.append(f'<rect y="{TOP + ROW * row}" width="{width}" height="{ROW - 6}" fill="#eef1f5"/>')
            parts.append(text(10, TOP + ROW * row + 14, name))
            continue
        parts.append(text(LEFT - 10, TOP + ROW * row + 14, name, "end"))
        for number, (compiler, colour) in enumerate(COLOURS.items()):
            y, end = TOP + ROW * row + 10 * number, origin + math.log2(results[compiler]) * DOUBLING
            parts.append(f'<path d="M{origin} {y + 5}H{end:.0f}" stroke="{colour}" stroke-width="9"/>')
        parts.append(text(max(end, origin) + 4, y + 9, f"{results['thunder']:.1f}"))
    size = f'width="{width}" height="{height}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([header, *parts, "</svg>"])


def main() -> None:
    speeds: dict[str, dict[str, float]] = {}
    for heading, path in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        speeds[heading] = {}
        for name, row in json.loads(Path(path).read_text())["table"].items():
            speeds[name] = {compiler: row["eager"]["step"] / row[compiler]["step"] for compiler in COLOURS}
    print(draw(speeds))


if __name__ == "__main__":
    main()
