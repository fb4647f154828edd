"""Rewritten code means what the original meant. These tests need no PyTorch, and run on every Python version."""

import argparse
import builtins
import collections
import contextlib
import dataclasses
import difflib
import fractions
import functools
import inspect
import operator
import pprint
import textwrap
import types

import pytest

from thunder_python_frontend.bytecode.rewriter import make_twin, rewrite_calls, rewrite_everything
from thunder_python_frontend.bytecode.sites import NULL


class PassThrough:
    """Hooks that do what the instruction would have done, and follow calls of Python functions."""

    def __init__(self, rewrite):
        self.seen = collections.Counter()
        self.rewritten = functools.cache(lambda code, _address: rewrite(code, self.find))

    def find(self, site):
        self.seen[site.hook] += 1
        return self

    def prepare_call(self, function, args, kwargs):
        if isinstance(function, types.MethodType):
            function, args = function.__func__, (function.__self__, *args)
        if isinstance(function, types.FunctionType):
            function = make_twin(function, self.rewritten(function.__code__, id(function.__code__)))
        return functools.partial(function, *args, **kwargs)

    def prepare_starred_call(self, function, args, kwargs=None):
        return self.prepare_call(function, args, kwargs or {})

    def load_global(self, namespace, name):
        return namespace[name] if name in namespace else getattr(builtins, name)

    def store_global(self, namespace, value, name):
        namespace[name] = value

    def import_module(self, namespace, level, names, name):
        return __import__(name, namespace, None, names, level)

    def load_cell(self, cell, name):
        return cell.cell_contents

    def store_cell(self, value, cell):
        cell.cell_contents = value

    def store_attribute(self, value, owner, name):
        setattr(owner, name, value)

    def store_item(self, value, owner, key):
        owner[key] = value

    def binary(self, left, right, name):
        return getattr(operator, f"__{name}__")(left, right)

    def in_place(self, left, right, name):
        return self.binary(left, right, "i" + name)

    def unary(self, value, name):
        return getattr(operator, name)(value)

    def is_in(self, item, container):
        return item in container

    def make_super(self, function, cls, instance):
        return function(cls, instance)

    def load_special(self, manager, name):
        return lambda *args: getattr(manager, name)(*(arg for arg in args if arg is not NULL))

    def enter_context(self, manager):
        return manager.__enter__(), manager.__exit__

    def build_dict(self, *flat):
        return dict(zip(flat[::2], flat[1::2]))

    def build_set(self, *items):
        return set(items)

    def build_string(self, *parts):
        return "".join(parts)

    def convert_value(self, value, conversion):
        return {"s": str, "r": repr, "a": ascii}[conversion](value)

    def match_keys(self, subject, keys):
        return tuple(subject[key] for key in keys) if all(key in subject for key in keys) else None

    def match_class(self, subject, cls, keywords, count):
        if isinstance(subject, cls):
            return tuple(getattr(subject, name) for name in (*cls.__match_args__[:count], *keywords))
        return None

    def unsupported(self, what):
        raise NotImplementedError(what)

    def unchanged(self, value, *_):
        return value

    compare = binary
    iterate = as_dict = as_key = as_keys = as_exception = name_value = unchanged
    get_attribute = import_from = getattr
    delete_attribute, get_item, delete_item = delattr, operator.getitem, operator.delitem
    truth, is_same, length, format_value = bool, operator.is_, len, format


@dataclasses.dataclass
class Point:
    x: int
    y: int

    def norm(self):
        return abs(self.x) + abs(self.y)


class Far(Point):
    def norm(self):
        return super().norm() * 2 + super(Far, self).norm()  # noqa: UP008


def operators():
    a, items = 7, [1, 2, 3, 4]
    a **= 2
    items[1:3] = [-a, +a, ~a]
    items[0] <<= 3
    del items[-1]
    return items[::2], items[1:], 1 < a <= 49 != 3, a or 0, a and 0, not a, a is not None, 2 not in items, a is items


def calls():
    def gather(first, /, *args, key=None, **kwargs):
        return first, args, key, kwargs

    return gather(1), gather(1, 2, key=3, other=4), gather(*[1, 2], **{"key": 5}, z=1), gather(*"ab"), Far(1, -2).norm()


def closures():
    total = 0

    def add(amount):
        nonlocal total
        total += amount
        return lambda: total

    return [add(i)() for i in range(4)], {i: total for i in range(2)}, {i % 2 for i in range(5)}, {total: 1}, {total}


def generators():
    def inner():
        received = yield 1
        return received

    def outer():
        try:
            yield (yield from inner())
        finally:
            log.append("closed")

    log, generator = [], outer()
    first, *rest, last = next(generator), generator.send("sent"), 3, 4
    generator.close()
    return first, rest, last, log, any(i > 2 for i in range(5))


def exceptions():
    log = []
    for kind in (KeyError, ValueError, None):
        try:
            with contextlib.suppress(KeyError) as entered:
                log.append(entered)
                if kind:
                    raise kind from OSError
        except ValueError as error:
            log.append(repr(error.__cause__))
        else:
            log.append("quiet")
        finally:
            log.append("end")
    return log


def formatting():
    from os import path

    width, word = 7, "é"
    return f"{word!r:>{width}}|{word!a}|{width:03d}|{word}|{word!s:^5}", path.sep


def matching():
    def describe(subject):
        match subject:
            case [first, *rest]:
                return first, rest
            case {"key": value, **others}:
                return value, others
            case Point(0, y=height):
                return height
        return None

    return [describe(subject) for subject in ([1, 2], {"key": 1, "b": 2}, Point(0, 5), Point(1, 5), {})]


def standard_library():
    parser = argparse.ArgumentParser(prog="tool")
    parser.add_argument("--count", type=int)
    return (
        vars(parser.parse_args(["--count", "3"])),
        pprint.pformat({str(i): list(range(30)) for i in range(3)}),
        list(difflib.ndiff(["one", "two"], ["ore", "two", "three"])),
        textwrap.fill("word " * 40),
        fractions.Fraction(355, 113).limit_denominator(10),
        str(inspect.signature(textwrap.fill)),
    )


@pytest.mark.parametrize("rewrite", [rewrite_everything, rewrite_calls])
@pytest.mark.parametrize(
    "program", [operators, calls, closures, generators, exceptions, formatting, matching, standard_library]
)
def test_meaning_is_kept(program, rewrite):
    hooks = PassThrough(rewrite)
    assert hooks.prepare_call(program, (), {})() == program()


def test_reads_and_writes_reach_hooks():
    def program(box):
        box.items[0] = box.count + len(box.items)

    hooks = PassThrough(rewrite_everything)
    hooks.prepare_call(program, (types.SimpleNamespace(items=[0], count=2),), {})()
    assert hooks.seen == {"get_attribute": 3, "load_global": 1, "call": 1, "binary": 1, "store_item": 1}


def test_an_unsupported_instruction_refuses_only_when_reached():
    def program(define):
        if define:

            class Local:
                pass

        return 1

    hooks = PassThrough(rewrite_everything)
    assert hooks.prepare_call(program, (False,), {})() == 1
    with pytest.raises(NotImplementedError, match="class definition"):
        hooks.prepare_call(program, (True,), {})()


def test_the_line_table_covers_code_with_wide_columns():
    namespace = {}
    exec("def wide(a):\n    return " + " + ".join(["a.real"] * 40), namespace)
    code = rewrite_everything(namespace["wide"].__code__, lambda site: None)
    assert list(code.co_lines())[-1][1] == len(code.co_code)


def test_errors_keep_their_line():
    def program():
        numerator = 1
        return numerator / 0

    with pytest.raises(ZeroDivisionError) as caught:
        PassThrough(rewrite_everything).prepare_call(program, (), {})()
    lines = [entry.lineno + 1 for entry in caught.traceback if entry.name == "program"]
    assert lines == [program.__code__.co_firstlineno + 2]
