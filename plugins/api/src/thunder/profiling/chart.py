"""Draws a profile's timeline over its memory curve, in HTML that needs no script."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape

from thunder.profiling import tables
from thunder.profiling.links import Links
from thunder.profiling.results import UNCOMPILED, Profile, Step

_MOST_BOXES = 4000  # steps that are narrower than one in so many are joined
_ZOOMS = (1, 4, 16)
_CURVE_TOP = 128  # in pixels, as in the style sheet
_CURVE_HEIGHT = 184
_OTHER_LINES = "#bcc3cf"
_NO_LINE = "#4b5363"
_KINDS = {
    "parameter": "#aeb9cc",
    "input or buffer": "#d5dbe6",
    "optimizer's state": "#b9a7dc",
    "gradient": "#f0b67f",
    "saved for backward": "#79aee6",
    "intermediate": "#86cba4",
    "kernel's scratch": "#e58f9c",
    "made by Python": "#dccf7a",
}
_LAYER = re.compile(r".*?[.\[](\d+)(?![^.\]])|(\d+)(?![^.])")


def chart(profile: Profile, links: Links) -> str:
    """The chart, with its buttons and its legends."""
    total = profile.timeline_seconds
    memory = profile.memory
    ceiling = max(memory.peak, memory.eager_peak, 1)

    def across(start: float, end: float) -> str:
        return f"left:{start / total:.4%};width:{(end - start) / total:.4%}"

    def height(bytes: float) -> str:
        return f"top:{_CURVE_TOP + _CURVE_HEIGHT * (1 - bytes / ceiling):.1f}px"

    plot = [*_ticks(total), _curve(profile, ceiling)]
    for is_backward, start, end in _runs(profile.steps, lambda step: step.is_backward):
        name = "backward" if is_backward else "forward"
        plot.append(f'<div class="band pass {name}" style="{across(start, end)}">{name}</div>')
    for layer, start, end in _runs([step for step in profile.steps if step.location], _layer_of):
        if isinstance(layer, tuple) and end - start > total / _MOST_BOXES:
            path, text = escape(layer[0]), f"<span>{escape(layer[1])}</span>"
            plot.append(f'<div class="band layer" style="{across(start, end)}" title="{path}">{text}</div>')
    times = [time for time, _ in memory.curve]
    for step, start, end in _boxes(profile.steps, total):
        level = sum(memory.curve[max(bisect.bisect_right(times, step.start) - 1, 0)][1].values())
        colour = links.colour(step.location) or (_OTHER_LINES if step.location else _NO_LINE)
        target = f' href="#{links.anchor(step.location)}"' if step.location else ""
        style = f"{across(start, end)};--colour:{colour}"
        plot.append(f'<a class="step"{target} tabindex="-1" style="{style}" title="{escape(_hint(step, level))}"></a>')
    eager = tables.size(memory.eager_peak)
    plot.append(f'<div class="level" style="{height(memory.eager_peak)}">eager\'s peak, {eager}</div>')
    if (peak := memory.peak_step) is not None:
        at = (peak.start + peak.seconds / 2) / total
        label = f"peak, {tables.size(memory.peak)}"
        plot.append(f'<div class="peak{" late" * (at > 0.5)}" style="left:{at:.4%}">{label}</div>')

    axis = [f'<div style="top:{top}px">{name}</div>' for name, top in (("pass", 27), ("layer", 47), ("line", 80))]
    levels = itertools.takewhile(lambda level: level <= ceiling, itertools.count(unit := _round(ceiling / 4), unit))
    axis += (f'<div style="{height(level)}">{tables.size(level)}</div>' for level in levels)
    buttons = "".join(
        f'<input class="zoom" type="radio" name="zoom" id="zoom-{zoom}"{" checked" * (zoom == 1)}>'
        f'<label for="zoom-{zoom}">{zoom}&times;</label>'
        for zoom in _ZOOMS
    )
    scrolled = f'<div class="scroll"><div class="plot">{"".join(plot)}</div></div>'
    drawing = f'<div class="chart"><div class="axis">{"".join(axis)}</div>{scrolled}</div>'
    return f"<div>{buttons}{drawing}</div>{_legends(profile, links)}"


def _legends(profile: Profile, links: Links) -> str:
    def entry(colour: str, text: str) -> str:
        return f'<span><i class="swatch" style="--colour:{colour}"></i>{text}</span>'

    lines = [f"<span>{links.link(where)}</span>" for where in links.coloured]
    lines += [entry(_OTHER_LINES, "other lines"), entry(_NO_LINE, "uncompiled, and glue")]
    at_peak = tables.bytes_by_kind(profile)
    kinds = [
        entry(_KINDS[kind], escape(kind) + (f", {tables.size(at_peak[kind])}" if kind in at_peak else ""))
        for kind in _kinds(profile)
        if any(levels.get(kind, 0) > profile.memory.peak / _CURVE_HEIGHT for _, levels in profile.memory.curve)
    ]
    legends = (("Time", lines), ("Memory, with its size at the peak", kinds))
    return "".join(f'<p class="legend"><span class="note">{title}</span>{"".join(some)}</p>' for title, some in legends)


def _round(value: float) -> float:
    """The least of 1, 2 or 5 times a power of ten that is no less than a value."""
    power = 10 ** math.floor(math.log10(value))
    return float(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value))


def _ticks(total: float) -> Iterator[str]:
    step = _round(total / 12) / 10
    for count in range(math.ceil(total / step)):
        label = tables.duration(count * step) if count else "0"
        yield f'<div class="tick{" minor" * bool(count % 10)}" style="left:{count * step / total:.4%}">{label}</div>'


def _runs(steps: Sequence[Step], key: Callable[[Step], object]) -> Iterator[tuple[object, float, float]]:
    for value, group in itertools.groupby(steps, key):
        run = list(group)
        yield value, run[0].start, run[-1].start + run[-1].seconds


def _layer_of(step: Step) -> tuple[str, str] | None:
    """The path and the label of the numbered layer that a step is in, or else of its module."""
    module = step.location.module if step.location else ""
    if numbered := _LAYER.match(module):
        return numbered[0], numbered[1] or numbered[2]
    return (module, module.rpartition(".")[2]) if module else None


def _boxes(steps: Sequence[Step], total: float) -> Iterator[tuple[Step, float, float]]:
    """Each step with its start and its end. Narrow neighbours share the box of the longest of them."""
    longest = None
    start = 0.0
    for step in steps:
        longest = step if longest is None or step.seconds > longest.seconds else longest
        end = step.start + step.seconds
        if end - start >= total / _MOST_BOXES or step is steps[-1]:
            yield longest, start, end
            longest = None
            start = end


def _hint(step: Step, level: int) -> str:
    facts = [tables.duration(step.seconds)]
    facts += [tables.size(step.bytes) + " moved"] * bool(step.bytes) + [tables.arithmetic(step.flops)] * bool(
        step.flops
    )
    if step.least_seconds and step.seconds:
        facts.append(f"{step.least_seconds / step.seconds:.0%} of peak")
    name = f"{step.executor}: {step.name}" + (", backward" if step.is_backward and step.executor != UNCOMPILED else "")
    places = [f"{where.place} {where.module}".rstrip() for where, _ in step.sources[:3]]
    return "\n".join([name, ", ".join(facts), *places, f"{tables.size(level)} alive"])


def _kinds(profile: Profile) -> list[str]:
    return [kind for kind in _KINDS if any(levels.get(kind) for _, levels in profile.memory.curve)]


def _curve(profile: Profile, ceiling: int) -> str:
    """The kinds of memory, one on top of the other. Each column has the highest level of its time."""
    total = profile.timeline_seconds
    columns: dict[int, dict[str, int]] = {}
    for time, levels in profile.memory.curve:
        column = int(time / total * _MOST_BOXES)
        if column in columns and sum(levels.values()) < sum(columns[column].values()):
            column += 1  # so that the lower level still follows the higher
        columns[column] = levels
    kinds = _kinds(profile)
    paths = []
    for count in range(len(kinds), 0, -1):
        outline = [f"M0 {_CURVE_HEIGHT}"]
        previous = None
        for column, levels in sorted(columns.items()):
            top = round(_CURVE_HEIGHT * (1 - sum(levels.get(kind, 0) for kind in kinds[:count]) / ceiling), 1)
            if top != previous:
                outline.append(f"H{column}V{top}")
            previous = top
        paths.append(f'<path fill="{_KINDS[kinds[count - 1]]}" d="{"".join(outline)}H{_MOST_BOXES}V{_CURVE_HEIGHT}Z"/>')
    box = f'viewBox="0 0 {_MOST_BOXES} {_CURVE_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} role="img" aria-label="Live memory over time">{"".join(paths)}</svg>'
