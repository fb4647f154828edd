"""An explanation as one HTML page, with no script and nothing to fetch. Every text in it passes through `escape`."""

from __future__ import annotations

import difflib
import itertools
from html import escape

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from thunder.explanation import Explanation, Operation
from thunder_core import BoundSymbol, Trace
from thunder_core.ir.printing import Printer

_COLOURS = ("#bfe3c0", "#ffd9a0", "#b9d7f5", "#f3c1d6", "#d9ccf2", "#f1efa9", "#b5e6e2")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 80rem; padding: 0 1rem; color: #222 }
pre { margin: 0; font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; table-layout: fixed }
td, th { border-top: 1px solid #ddd; padding: .3rem .5rem; text-align: left; vertical-align: top }
th:first-child { width: 35% }
summary { cursor: pointer } .place, .why { color: #666; font-size: 12px }
.badge { border-radius: .3rem; padding: 0 .4rem; font-size: 12px }
.added { background: #dff5df } .removed { background: #fde2e2 }
.graph { overflow: auto; max-height: 45rem; border: 1px solid #ddd }
"""
_BOX_WIDTH = 170
_BOX_HEIGHT = 26
_GAP = 22


def page(explanation: Explanation) -> str:
    """The HTML of an explanation."""
    colours = dict(zip(explanation.executors, itertools.cycle(_COLOURS))) | {"torch": "#e4e4e4"}
    parts = [f"<h1>{escape(explanation.name)}</h1>", _pre("\n".join(explanation.summary()))]
    for title, problems in (("Runs as Python", explanation.fallbacks), ("Compiled again", explanation.recompilations)):
        if problems:
            parts += [f"<h2>{title}</h2>", *map(_pre, problems)]
    directions = (
        ("Forward", [explanation.traces] if explanation.traces else [], explanation.forward),
        ("Backward", explanation.backward_stages, explanation.backward),
    )
    for title, functions, operations in directions:
        if functions:
            calls = [(stages[-1], line) for stages in functions for line in stages[-1].body if line.sym.executor]
            parts += [f"<h2>{title}</h2>", _table(calls, operations, colours)]
            parts += ["<h3>Dataflow</h3>", _graph([line for _, line in calls], operations, colours)]
            parts.append("<h3>Stages</h3>")
            for stages in functions:
                parts += map(_stage, (None, *stages), stages)
    return document(f"Thunder: {explanation.name}", _STYLE + HtmlFormatter().get_style_defs(".code"), parts)


def document(title: str, style: str, parts: list[str]) -> str:
    """A page of HTML parts, in which the browser runs no script and fetches nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += f"<title>{escape(title)}</title><style>{style}</style>"
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n"


def _pre(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _code(source: str) -> str:
    return f'<pre class="code">{highlight(source, PythonLexer(), HtmlFormatter(nowrap=True))}</pre>'


def _table(calls: list[tuple[Trace, BoundSymbol]], operations: tuple[Operation, ...], colours: dict[str, str]) -> str:
    rows = ["<tr><th>Source</th><th>Trace</th></tr>"]
    for (trace, line), operation in zip(calls, operations):
        parts = line.subsymbols if line.sym.is_fusion else (line,)
        locations = dict.fromkeys(part.location for part in parts if part.location)
        source = "".join(f'<div class="place">{escape(where.place)}</div>{_code(where.text)}' for where in locations)
        colour = colours.get(operation.executor, _COLOURS[0])
        cell = f'<span class="badge" style="background: {colour}">{escape(operation.executor)}</span>'
        cell += _code("\n".join(Printer(trace, comments=True).annotated(line)))
        cell += "".join(
            f'<div class="why">not {escape(f"{name}: {why}")}</div>' for name, why in operation.declined.items()
        )
        if operation.code:
            cell += f"<details><summary>Generated code</summary>{_pre(operation.code)}</details>"
        rows.append(f"<tr><td>{source}</td><td>{cell}</td></tr>")
    return f"<table>{''.join(rows)}</table>"


def _stage(before: Trace | None, after: Trace) -> str:
    if before is None:
        body = _code(after.python())
    else:
        changes = difflib.unified_diff(before.python().splitlines(), after.python().splitlines(), lineterm="", n=2)
        kinds = {"+": "added", "-": "removed"}
        body = "".join(f'<pre class="{kinds.get(text[:1], "same")}">{escape(text)}</pre>' for text in list(changes)[2:])
    return f"<details><summary>{escape(after.provenance)}</summary>{body}</details>"


def _graph(lines: list[BoundSymbol], operations: tuple[Operation, ...], colours: dict[str, str]) -> str:
    """The dataflow graph as SVG. Each call is a box, one row below the lowest that feeds it."""
    makers: dict[str, tuple[int, int]] = {}
    widths: dict[int, int] = {}
    edges = []
    boxes = []
    for line, operation in zip(lines, operations):
        sources = {makers[arg.name] for arg in line.flat_proxy_args if arg.name in makers}
        row = max((source_row + 1 for _, source_row in sources), default=0)
        column = widths[row] = widths.get(row, -1) + 1
        makers.update((out.name, (column, row)) for out in line.flat_proxy_outs)
        x, y = _corner(column, row)
        for left, top in itertools.starmap(_corner, sources):
            edges.append(f'<path d="M{left + _BOX_WIDTH // 2} {top + _BOX_HEIGHT}L{x + _BOX_WIDTH // 2} {y}"/>')
        colour = colours.get(operation.executor, _COLOURS[0])
        hint = escape(f"{operation.executor}: {', '.join(operation.operators)}")
        boxes.append(
            f'<g><title>{hint}</title><rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" '
            f'fill="{colour}"/><text x="{x + 8}" y="{y + 17}" font-size="12">{escape(operation.name[:24])}</text></g>'
        )
    width, height = _corner(max(widths.values(), default=0) + 1, len(widths))
    drawing = f'<g stroke="#999">{"".join(edges)}</g>{"".join(boxes)}'
    return f'<div class="graph"><svg width="{width}" height="{height}" role="img">{drawing}</svg></div>'


def _corner(column: int, row: int) -> tuple[int, int]:
    return _GAP + column * (_BOX_WIDTH + _GAP), _GAP + row * (_BOX_HEIGHT + _GAP)
