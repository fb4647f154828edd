"""References: how to find an object again in another process, by a path from a module or from the jitted function."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import importlib
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from thunder_core.errors import CannotLoad
from thunder_core.fingerprints import WRAPPED_FUNCTIONS, closure_of, fingerprint

Step = tuple[str, Any]
"""One of ("name", key in `vars`), ("attribute", name), ("item", key), ("cell", index), ("constant", index) and
("type", None)."""

Path = tuple[str | None, tuple[Step, ...]]

_PARTS: dict[type, tuple[str, ...]] = WRAPPED_FUNCTIONS | {
    types.FunctionType: ("__code__", "__wrapped__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func",),
    functools.cached_property: ("func",),
}
_BROKEN_PATH = (LookupError, AttributeError, TypeError, ValueError)
_LITERALS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_OBJECTS = 50_000  # in one search
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_NAMED = (type, types.CodeType, types.BuiltinFunctionType, *_PARTS)


class Reference(NamedTuple):
    """A path to an object, and that object's fingerprint."""

    module: str | None  # `None` is for the jitted function
    steps: tuple[Step, ...]
    fingerprint: str

    def resolve(self, function: Any) -> Any:
        """Give the object that the path leads to now. It raises `CannotLoad` unless the fingerprints are equal."""
        try:
            found = function if self.module is None else _module(self.module)
            for step in self.steps:
                found = _follow(found, *step)
        except (ImportError, *_BROKEN_PATH):
            raise CannotLoad(f"{self} is gone") from None
        if fingerprint(found) != self.fingerprint:
            raise CannotLoad(f"{self} has changed")
        return found

    def __str__(self) -> str:
        return ".".join([self.module or "the jitted function", *(str(key) for _, key in self.steps)])


def _module(name: str) -> types.ModuleType:
    """A library may import its own parts late. Nothing else is imported, since that could run a script."""
    if name not in sys.modules and name.partition(".")[0] in sys.modules:
        importlib.import_module(name)
    return sys.modules[name]


def _follow(owner: Any, kind: str, key: Any) -> Any:
    if kind == "name":
        return vars(owner)[key]
    if kind == "cell":
        return owner.__closure__[key].cell_contents
    if kind == "item":
        return owner[key]
    if kind == "type":
        return type(owner)
    return owner.co_consts[key] if kind == "constant" else getattr(owner, key)


class Locator:
    """Finds paths to objects. It looks in each object's own module first, since other paths are accidents.

    `hints` has the paths that earlier searches for the same function have found, by id, and gains this one's.
    """

    def __init__(self, function: Any, hints: dict[int, Path]) -> None:
        self._function = function
        self._hints = hints
        self._paths: dict[int, tuple[Path, Any]] = {}  # with the object, so that its id stays its own
        self._searched: set[tuple[str | None, bool]] = set()
        self._used: dict[str | None, None] = {}  # the modules of the references so far

    def reference(self, target: Any) -> Reference | None:
        path = self._path(target)
        if path is None:
            return None
        self._used[path[0]] = None
        self._hints[id(target)] = path
        if type(target) is types.FunctionType:  # its code is likely to be asked for next
            code = target.__code__
            self._paths.setdefault(id(code), ((path[0], (*path[1], ("attribute", "__code__"))), code))
        return Reference(*path, fingerprint(target))

    def _path(self, target: Any) -> Path | None:
        kind = type(target)
        if target is self._function:  # whatever its name leads to
            return None, ()
        if (path := own_path(target)) is not None:
            return path
        if issubclass(kind, enum.Enum) and (owner := self._path(kind)) is not None:
            return owner[0], (*owner[1], ("attribute", target.name))
        if (path := self._hints.get(id(target))) is not None and _leads_to(path, target, self._function):
            return path
        self._search(None, through_instances=False)
        places = self._places(target)
        while id(target) not in self._paths and (place := next(places, None)) is not None:
            self._search(*place)
        return self._paths[id(target)][0] if id(target) in self._paths else None

    def _places(self, target: Any) -> Iterator[tuple[str | None, bool]]:
        """Where to search for an object, the likeliest and cheapest first."""
        kind = type(target)
        homes = [kind.__module__, "types"]  # which has the names of the built-in classes
        if kind is types.CodeType:
            homes = self._modules_by_file.get(target.co_filename, [])
        elif issubclass(kind, _NAMED) or hasattr(kind, "__objclass__"):
            homes.insert(0, str(getattr(getattr(target, "__objclass__", target), "__module__", None)))
        yield from ((home, False) for home in homes)
        yield from ((name, False) for name in reversed(list(self._used)))
        yield None, True
        yield from ((home, True) for home in homes)
        yield from ((name, True) for name in reversed(list(self._used)))
        yield from ((name, False) for name, names in _modules() if id(target) in map(id, list(names.values())))

    @functools.cached_property
    def _modules_by_file(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for name, names in _modules():
            found[str(names.get("__file__"))].append(name)
        return found

    def _search(self, module: str | None, through_instances: bool) -> None:
        """Record the shortest path to all that a module leads to, or the jitted function, short of other modules."""
        if (module, through_instances) in self._searched or (module is not None and module not in sys.modules):
            return
        self._searched.add((module, through_instances))
        start = self._function if module is None else sys.modules[module]
        pending: collections.deque[tuple[Any, tuple[Step, ...]]] = collections.deque([(start, ())])
        seen = {id(start)}
        while pending and len(seen) < _MOST_OBJECTS:
            owner, steps = pending.popleft()
            self._paths.setdefault(id(owner), ((module, steps), owner))
            home = None if owner is start else own_path(owner)
            if home is not None and (home[0] != module or type(owner) is dict):
                continue
            for step, part in itertools.chain(_parts(owner), _contents(owner) if through_instances else ()):
                if id(part) not in seen and type(part) not in _LITERALS:
                    seen.add(id(part))
                    pending.append((part, (*steps, step)))


def _leads_to(path: Path, target: Any, function: Any = None) -> bool:
    module, steps = path
    try:
        found = function if module is None else sys.modules[module]
        for step in steps:
            found = _follow(found, *step)
    except _BROKEN_PATH:
        return False
    return found is target


def own_path(target: Any) -> Path | None:
    """The path that an object gives by its own name, if that leads to it."""
    return next((path for path in _claimed_paths(target) if path[0] is not None and _leads_to(path, target)), None)


def _claimed_paths(target: Any) -> Iterator[Path]:
    kind = type(target)
    if issubclass(kind, types.ModuleType):
        yield vars(target).get("__name__"), ()
    elif kind is dict:
        yield target.get("__name__"), (("attribute", "__dict__"),)
    elif issubclass(kind, (type, types.FunctionType)):
        yield target.__module__, tuple(("name", part) for part in target.__qualname__.split("."))
    elif kind is types.BuiltinFunctionType:
        for module in (target.__module__, "torch", "torch._C"):
            yield module, (("name", target.__name__),)
    elif kind in _DESCRIPTORS and (owner := own_path(target.__objclass__)) is not None:
        yield owner[0], (*owner[1], ("name", target.__name__))
    elif kind in (torch.dtype, torch.layout, torch.memory_format):
        yield "torch", (("name", str(target).removeprefix("torch.")),)


def _modules() -> list[tuple[str, dict[str, Any]]]:
    loaded = list(sys.modules.items())
    return [(name, vars(module)) for name, module in loaded if issubclass(type(module), types.ModuleType)]


def _parts(owner: Any) -> Iterator[tuple[Step, Any]]:
    """The definitions inside a definition."""
    kind = type(owner)
    if issubclass(kind, (type, types.ModuleType)):
        yield from ((("name", name), value) for name, value in list(vars(owner).items()) if type(name) is str)
    if kind is types.CodeType:
        constants = enumerate(owner.co_consts)
        yield from ((("constant", index), code) for index, code in constants if type(code) is types.CodeType)
    for name in _PARTS.get(kind, ()):
        if (part := getattr(owner, name, None)) is not None:
            yield ("attribute", name), part
    if kind is types.FunctionType:
        yield from ((("cell", index), held) for index, held in closure_of(owner))


def _contents(owner: Any) -> Iterator[tuple[Step, Any]]:
    """What an instance or a container holds. No code of the user's runs to find it."""
    kind = type(owner)
    yield ("type", None), kind
    if kind in (dict, collections.OrderedDict):
        yield from ((("item", key), item) for key, item in list(owner.items()) if type(key) in (str, int))
    elif kind in (list, tuple):
        yield from ((("item", index), item) for index, item in enumerate(owner))
    elif kind is types.FunctionType:
        yield from ((("attribute", name), getattr(owner, name)) for name in ("__globals__", "__defaults__"))
    elif issubclass(kind, type):
        yield ("attribute", "__mro__"), owner.__mro__
    elif kind.__dictoffset__ and not issubclass(kind, types.ModuleType):
        with contextlib.suppress(AttributeError):
            attributes = list(object.__getattribute__(owner, "__dict__").items())
            yield from ((("name", name), value) for name, value in attributes if type(name) is str)
