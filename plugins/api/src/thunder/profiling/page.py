"""A profile as one HTML page, with no script and nothing to fetch. Every text in it passes through `escape`."""

from __future__ import annotations

import collections
import linecache
from collections.abc import Iterator
from html import escape
from importlib import resources

from thunder.profiling import tables
from thunder.profiling.chart import chart
from thunder.profiling.links import Links
from thunder.profiling.results import Cost, Profile
from thunder.profiling.tables import Cell, Table, duration, size
from thunder.report import document
from thunder_core import SourceLocation

_OPEN_ROWS = 8
_CONTEXT_LINES = 2
_SHORT_COLUMNS = ("pass", "held as")
_HINT = "Point at one for its figures, and click it for its source."
_NOTES = {
    "Source lines": "Repeated layers are summed. Of peak: the rate of bytes or of arithmetic, over the machine's.",
    "Modules": "Each without its children. Repeated layers are summed.",
    "Kernels and library calls": "A kernel is one loop or one matmul of a fusion. Its line is its main one.",
    "Compiling": "Every compilation of these functions in this process.",
}


def page(profile: Profile) -> str:
    """The HTML of a profile."""
    lines = profile.lines
    links = Links([cost.location for cost in lines if cost.location])
    parts = [
        f"<h1>{escape(profile.name)}</h1>",
        _note(f"Machine: {tables.peaks(profile)}."),
        f'<div class="cards">{"".join(_cards(profile, lines, links))}</div>',
        "<h2>Timeline and live memory</h2>",
        _note(
            f"The steps were timed in runs of their own, and add up to {duration(profile.timeline_seconds)}. {_HINT}"
        ),
        chart(profile, links),
    ]
    makers = (tables.lines, tables.holders, tables.uncompiled, tables.modules, tables.kernels, tables.compiling)
    parts += (_table(table, links) for table in (make(profile) for make in makers) if table.rows)
    parts += _sources(profile, lines, links)
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return document(f"Thunder's profile of {profile.name}", style, parts)


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _cards(profile: Profile, lines: list[Cost], links: Links) -> Iterator[str]:
    def card(title: str, figure: str, beside: str, *paragraphs: str) -> str:
        body = "".join(f"<p>{each}</p>" for each in (f"<b>{figure}</b> {beside}", *paragraphs) if each)
        return f'<div class="card"><h2>{title}</h2>{body}</div>'

    def where(location: SourceLocation | None, module: str) -> str:
        return (links.link(location) + (f", in {escape(module)}" if module else "")) if location else ""

    executors = escape(tables.shares_of_executors(profile))
    yield card("One call", duration(profile.seconds), "", tables.speed(profile), executors)
    if lines and (slowest := lines[0]).location:
        share = f"{slowest.seconds / profile.timeline_seconds:.0%} of the call"
        share += f", eager {duration(slowest.eager_seconds)}" if slowest.eager_seconds else ""
        code = f"<code>{escape(slowest.location.text)}</code>"
        yield card(
            "Slowest source line",
            duration(slowest.seconds),
            share,
            where(slowest.location, slowest.module),
            code,
        )
    memory = profile.memory
    when = escape(tables.moment(memory.peak_step))
    if memory.peak_step and (location := memory.peak_step.location):
        when += f" at {where(location, location.module)}"
    kinds = ", ".join(f"{kind} {size(bytes)}" for kind, bytes in list(tables.bytes_by_kind(profile).items())[:3])
    yield card(
        "Peak of memory", size(memory.peak), f"eager {size(memory.eager_peak)}", f"Reached {when}", escape(kinds)
    )


def _table(table: Table, links: Links) -> str:
    def kind(position: int) -> str:
        if position < table.figures:
            return "figure" if position else "figure bar"
        column = table.columns[position]
        return "line" if column in ("line", "made by") else "short" if column in _SHORT_COLUMNS else "text"

    def content(cell: Cell) -> str:
        if isinstance(cell, SourceLocation):
            return f"{links.link(cell)} <code>{escape(cell.text)}</code>"
        return escape(cell or "")

    header = "".join(f'<th class="{kind(at)}">{escape(column)}</th>' for at, column in enumerate(table.columns))
    rows = [
        f'<tr style="--share:{weight / (table.weights[0] or 1):.0%}">'
        + "".join(f'<td class="{kind(at)}">{content(cell)}</td>' for at, cell in enumerate(row))
        + "</tr>"
        for row, weight in zip(table.rows, table.weights)
    ]
    first, rest = (
        f'<table class="costs"><tr>{header}</tr>{"".join(some)}</table>'
        for some in (rows[:_OPEN_ROWS], rows[_OPEN_ROWS:])
    )
    more = f"<details><summary>{len(rows) - _OPEN_ROWS} more</summary>{rest}</details>" if rows[_OPEN_ROWS:] else ""
    note = _note(_NOTES[table.title]) if table.title in _NOTES else ""
    return f"<h2>{escape(table.title)}</h2>{note}{first}{more}"


def _sources(profile: Profile, lines: list[Cost], links: Links) -> Iterator[str]:
    """Each line that the page links to, among its neighbours, with its time and what it holds at the peak."""
    costs = {(cost.location.filename, cost.location.lineno): cost for cost in lines if cost.location}
    held: collections.Counter[tuple[str, int]] = collections.Counter()
    for holder in profile.memory.holders:
        if holder.location:
            held[holder.location.filename, holder.location.lineno] += holder.bytes
    header = "".join(f"<th>{name}</th>" for name in ("forward", "backward", "eager", "at peak", "line", ""))
    if links.files:
        yield "<h2>Source</h2>"
    for filename, linked in links.files.items():
        near = {n for lineno in linked for n in range(lineno - _CONTEXT_LINES, lineno + _CONTEXT_LINES + 1)}
        shown = sorted({n for n in near if n > 0 and linecache.getline(filename, n)} | linked.keys())
        rows = []
        for previous, lineno in zip([None, *shown], shown):
            if previous != lineno - 1:
                function = linked[min(n for n in linked if n >= lineno)].function if lineno <= max(linked) else ""
                rows.append(f'<tr class="gap"><td colspan="5"></td><td>{escape(function)}</td></tr>')
            cost = costs.get((filename, lineno))
            times = (cost.forward_seconds, cost.backward_seconds, cost.eager_seconds) if cost else (0, 0, 0)
            heat = 0.55 * cost.seconds / (lines[0].seconds or 1) if cost else 0
            cells = [f'<td class="heat">{duration(each) if each else ""}</td>' for each in times[:2]]
            cells.append(f"<td>{duration(times[2]) if times[2] else ''}</td>")
            cells.append(f"<td>{size(held[filename, lineno]) if held[filename, lineno] else ''}</td>")
            cells.append(
                f'<td class="number">{lineno}</td><td>{escape(linecache.getline(filename, lineno).rstrip())}</td>'
            )
            name = f' id="{links.anchor(linked[lineno])}"' if lineno in linked else ""
            rows.append(f'<tr{name} style="--heat:{heat:.2f}">{"".join(cells)}</tr>')
        yield f'<p class="file"><code>{escape(filename)}</code></p>'
        yield f'<table class="source"><tr>{header}</tr>{"".join(rows)}</table>'
