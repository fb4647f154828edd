"""From a trace to Python source, and from there to a function."""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.errors import SourceLocation
from thunder_core.ir import functions, statements
from thunder_core.ir.journal import recording
from thunder_core.ir.names import identifier
from thunder_core.ir.proxies import Proxy, TensorProxy
from thunder_core.ir.sizes import Expression
from thunder_core.ir.symbol import BoundSymbol, Tag
from thunder_core.pytree import tree_leaves

if TYPE_CHECKING:
    from thunder_core.ir.trace import Trace

__all__ = [
    "Printer", "comment",
]  # fmt: skip

_INDENT = "    "


def comment(text: str) -> str:
    """A one-line comment, whatever `text` holds."""
    return "# " + "".join(character if character.isprintable() else " " for character in text).replace("```", "'''")


class Printer:
    """Prints one trace, and gathers the objects that its source refers to.

    A symbol's `python_printer(line, printer)` returns the source of a line, which may be several lines long.
    """

    def __init__(self, trace: Trace, *, comments: bool) -> None:
        self.trace = trace
        self.comments = comments
        name = identifier(trace.name)
        self.name = f"{name}_" if name == "torch" else name  # the function's, which is a global beside them
        self.globals: dict[str, Any] = {}
        self.lines: dict[int, int] = {}  # a line number of the source, and the index of its bound symbol
        self._is_imperative = trace.is_imperative
        self._saved_forms: dict[int, Any] = {}
        self._references: dict[int, str] = {}
        self._suffixes: dict[str, int] = {}

    def reference(self, target: Any, name: str = "constant", *, module: str | None = None, saved_as: Any = None) -> str:
        """An expression for an object.

        A name in `torch` or in the given `module` prints with its dots, but is bound to `target` for good: a later
        patch of `torch.nn.functional` does not change a compiled program. A saved program has `saved_as`, a `Recipe`
        or a `ByPath`, in the object's place.
        """
        if saved_as is not None:
            self._saved_forms[id(target)] = saved_as
        if id(target) not in self._references:
            path = name if module is None else f"{module}.{name}"
            is_dotted = module is not None or name.startswith("torch.")
            dotted = self._bind_path(target, path) if is_dotted else None
            self._references[id(target)] = dotted or self._bind_name(target, path)
        return self._references[id(target)]

    def _bind_path(self, target: Any, path: str) -> str | None:
        root = path.partition(".")[0]
        is_hidden = root != "torch" and (root in self.trace.names or root == self.name)
        is_free = not is_hidden and all(map(_is_name, path.split("."))) and functions.bind(self.globals, path, target)
        return path if is_free else None

    def _bind_name(self, target: Any, wish: str) -> str:
        base = name = identifier(wish)
        while name in self.globals or name in self.trace.names or name == self.name:
            self._suffixes[base] = self._suffixes.get(base, 0) + 1
            name = f"{base}_{self._suffixes[base]}"
        self.globals[name] = target
        return name

    def value(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Proxy):
            return value.name
        if isinstance(value, Expression):
            return value.text
        if value is None or value is Ellipsis or kind in (bool, int, str, bytes):
            return "..." if value is Ellipsis else repr(value)
        if kind is float and math.isfinite(value):
            return repr(value)
        if kind is float and math.isinf(value):
            return f"float('{value}')"
        if kind is tuple:
            return _parenthesized(self._values(value), len(value))
        if kind is list:
            return f"[{self._values(value)}]"
        if kind is dict:
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if kind is slice:
            return f"slice({self._values((value.start, value.stop, value.step))})"
        if isinstance(value, (tuple, list)):
            items = self._values(value) if hasattr(kind, "_fields") else f"[{self._values(value)}]"
            return f"{self.reference(kind, 'torch.Size' if kind is torch.Size else kind.__name__)}({items})"
        if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
            return self.reference(value, str(value))
        if isinstance(value, torch.device):
            return self.reference(_interned_devices.setdefault(value, value), str(value))
        named = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType))
        return self.reference(value, value.__name__ if named else "nan" if kind is float else kind.__name__.lower())

    def _values(self, values: Any) -> str:
        return ", ".join(map(self.value, values))

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        named = [
            f"{key}={self.value(value)}" if _is_name(key) else f"**{self.value({key: value})}"
            for key, value in kwargs.items()
        ]
        return ", ".join([*map(self.value, args), *named])

    def assignment(self, line: BoundSymbol, expression: str) -> str:
        """`expression`, assigned to what the line defines."""
        if not line.flat_proxy_outs:
            return expression
        return f"{self._target(line.output, {proxy.name for proxy in line.flat_proxy_outs})} = {expression}"

    def _target(self, output: Any, defined: set[str], nested: bool = False) -> str:
        if isinstance(output, (tuple, list)) and output:
            items = ", ".join(self._target(item, defined, True) for item in output)
            return _parenthesized(items, len(output)) if nested or len(output) == 1 else items
        return output.name if isinstance(output, Proxy) and output.name in defined else "_"

    def describe(self, proxy: Proxy, device: bool = False) -> str:
        return f"{proxy.device} {proxy.describe()}" if device and isinstance(proxy, TensorProxy) else proxy.describe()

    def call(self, line: BoundSymbol) -> str:
        sym = line.sym
        callee = sym.python_impl if sym.executor and sym.python_impl else sym
        arguments = self.arguments(line.args, line.kwargs)
        if Tag.JOURNALED in sym.tags and sym.executor is not None:
            arguments = f"{arguments}, journal=journal".removeprefix(", ")
        return self.assignment(line, f"{self.reference(callee, sym.name, module=sym.module)}({arguments})")

    def statement(self, line: BoundSymbol) -> str:
        text = line.sym.python_printer(line, self) if line.sym.python_printer else self.call(line)
        if Tag.JOURNALED in line.marks and line.sym.executor is not None:
            contexts = f"{self.reference(recording, 'recording')}(journal)"
            if Tag.NO_GRAD in line.marks:
                contexts += f", {self.reference(torch.no_grad, 'torch.no_grad')}()"
            return f"with {contexts}: {text}"
        if self._is_imperative and Tag.NO_GRAD in line.marks and line.sym.executor is not None:
            return f"with {self.reference(torch.no_grad, 'torch.no_grad')}(): {text}"
        return text

    def annotated(self, line: BoundSymbol) -> list[str]:
        texts = self.statement(line).split("\n")
        tensors = [out.describe() for out in line.flat_proxy_outs if isinstance(out, TensorProxy)]
        if tensors and not texts[-1].startswith("#"):
            texts[-1] += f"  # {', '.join(tensors)}"
        if line.sym.is_fusion or line.sym.executor is None:
            inner = Printer(self.trace, comments=False)
            texts += [comment(f"  {inner.statement(subsymbol)}") for subsymbol in line.subsymbols]
        return texts

    def source(self) -> str:
        trace = self.trace
        # A container is passed whole, under a name of its own, and unpacked on entry.
        parameters = [arg.name if isinstance(arg, Proxy) else f"_arg{i}" for i, arg in enumerate(trace.args)]
        keywords = ["*", "journal=None"] if takes_a_journal(trace) else []
        texts = [comment(f"Made by: {trace.provenance}")] if trace.provenance else []
        texts.append(f"def {self.name}({', '.join([*parameters, *keywords])}):")
        for parameter, arg in zip(parameters, trace.args):
            texts += (_INDENT + text for text in self._unpacking(arg, parameter))
        lines = list(enumerate(trace.bound_symbols))
        frame = trace.frame
        if frame.tail is not None:
            lines.pop()  # the tail has its own `return`
        header = list(itertools.takewhile(lambda item: item[1].sym is statements.unpack, lines))
        self._print(texts, header, _INDENT)
        indent = _INDENT
        if frame.cleanup:
            texts.append(f"{_INDENT}try:")
            indent += _INDENT
        self._print(texts, [(None, line) for line in frame.setup], indent)
        self._print(texts, lines[len(header) :], indent)
        if frame.tail is not None:
            self._print_tail(texts, frame.tail, indent)
        if texts[-1].lstrip().startswith(("#", "def ")):
            texts.append(f"{indent}pass")
        if frame.cleanup:
            texts.append(f"{_INDENT}finally:")
            self._print(texts, [(None, line) for line in frame.cleanup], indent)
        return "\n".join(texts) + "\n"

    def _print(self, texts: list[str], lines: Sequence[tuple[int | None, BoundSymbol]], indent: str) -> None:
        """Append the source of lines. Those of the body come with their index."""
        shown: SourceLocation | None = None
        for index, line in lines:
            if self.comments and line.location and line.location != shown:
                shown = line.location
                texts += ["", indent + comment(f"{shown.place}  {shown.text}".rstrip())]
            for text in self.annotated(line) if self.comments else self.statement(line).split("\n"):
                if text:
                    texts.append(indent + text)
                if text and index is not None:
                    self.lines[len(texts)] = index

    def _print_tail(self, texts: list[str], tail: Trace, indent: str) -> None:
        if self.comments:
            texts.append("")
        # A pass may have put another value in the place of one that the tail reads.
        pairs = zip(tree_leaves(tail.args), tree_leaves(self.trace.output), strict=True)
        renamed = {arg.name: text for arg, value in pairs if (text := self.value(value)) != arg.name}
        if renamed:
            texts.append(f"{indent}{', '.join(renamed)} = {', '.join(renamed.values())}")
        self._is_imperative = tail.is_imperative
        self._print(texts, [(None, line) for line in tail.bound_symbols if line.sym is not statements.unpack], indent)
        self._is_imperative = self.trace.is_imperative

    def _unpacking(self, arg: Any, parameter: str) -> list[str]:
        if isinstance(arg, Proxy):
            return [] if arg.name == parameter else [f"{arg.name} = {parameter}"]
        if type(arg) is list and arg and all(isinstance(item, Proxy) for item in arg):
            # The callee empties a list, so that the caller's reference does not keep its items alive.
            return [f"{', '.join(item.name for item in arg)}, = {parameter}", f"{parameter}.clear()"]
        items = arg.items() if type(arg) is dict else enumerate(arg) if isinstance(arg, (tuple, list)) else ()
        return [text for key, item in items for text in self._unpacking(item, f"{parameter}[{self.value(key)}]")]

    def function(self, edit: Callable[[str], str] | None = None) -> Callable[..., Any]:
        """The function that the source defines, after `edit` has had its way with the text."""
        source = self.source()
        definition = functions.Definition(edit(source) if edit else source, self.lines, self._saved_forms)
        return functions.define(self.name, definition, self.globals)


def takes_a_journal(trace: Trace) -> bool:
    """Whether the trace's function has the keyword parameter `journal`."""
    return any(Tag.JOURNALED in line.tags for line in trace.bound_symbols)


def _parenthesized(items: str, count: int) -> str:
    return f"({items},)" if count == 1 else f"({items})"


_interned_devices: dict[torch.device, torch.device] = {}


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and (identifier(text) == text.strip("_") or not text.strip("_"))
