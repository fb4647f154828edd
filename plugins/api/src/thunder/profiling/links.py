"""The anchors and the colours by which the parts of a page refer to source lines."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from thunder_core import SourceLocation

_COLOURS = ("#d9412b", "#2a72d4", "#eda100", "#1b9e77", "#8455c9", "#e37bb0", "#35b5d6", "#8c6239")


class Links:
    """Hands out links to source lines, and remembers which lines the page has to show."""

    def __init__(self, slowest_first: Sequence[SourceLocation]) -> None:
        self.coloured = slowest_first[: len(_COLOURS)]
        self.files: dict[str, dict[int, SourceLocation]] = {}
        self._colours = {(where.filename, where.lineno): colour for where, colour in zip(slowest_first, _COLOURS)}
        self._numbers: dict[str, int] = {}
        for where in slowest_first:
            self.anchor(where)

    def anchor(self, where: SourceLocation) -> str:
        """The id of a line's row. It has none of the user's text."""
        self.files.setdefault(where.filename, {}).setdefault(where.lineno, where)
        return f"source-{self._numbers.setdefault(where.filename, len(self._numbers))}-{where.lineno}"

    def colour(self, where: SourceLocation | None) -> str | None:
        """The colour of one of the slowest lines."""
        return self._colours.get((where.filename, where.lineno)) if where else None

    def link(self, where: SourceLocation) -> str:
        """A link to a line, after its colour."""
        swatch = f'<i class="swatch" style="--colour:{colour}"></i>' if (colour := self.colour(where)) else ""
        return f'<a class="place" href="#{self.anchor(where)}">{swatch}{escape(where.place)}</a>'
