"""Random Python that reads and writes outside state, which its caller also changes between calls.

Each program runs in two worlds made from the same source, in one as it is and in the other compiled. After every call
the result or exception, all state, and which objects are the same must agree.
"""

import collections
import dataclasses
import string
import types
import warnings

import torch

import thunder

WORLD = """
import collections, io, math, types, torch

class Base:
    factor = 2
    def scaled(self, value): return value * self.factor

class Thing(Base):
    def __init__(self, count): self.count, self.items, self.weight = count, [count, 1], torch.ones(3) * count
    @property
    def twice(self): return self.count * 2
    @twice.setter
    def twice(self, value): self.count = value // 2
    def bump(self, step=1):
        self.count += step
        return self.count
    def __enter__(self): self.items.append(7)
    def __exit__(self, *exception): self.count += self.items.pop()

class Slotted:
    __slots__ = ("value",)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.gain = 2
    def forward(self, x):
        if self.training: self.total += 1
        return x * self.gain + self.total

def make_counter():
    ticks = 0
    def tick(step):
        nonlocal ticks
        ticks += step
        return ticks
    return tick

def helper(value, extra=1): return value + extra
def other_helper(value, extra=3): return value - extra
def each(items):
    for item in items[:3]: yield item + number

number, ratio, flag, label = 3, 0.5, True, "a"
state, spare = torch.arange(3.0), torch.ones(3)
items, more, log = [1, 2, 3], [4], []
table, ordered, counts = {"a": 1, "b": 2}, collections.OrderedDict(a=1, b=2), collections.defaultdict(int)
seen, recent = {1, 2}, collections.deque([1], maxlen=3)
thing, partner, slotted, net, tick = Thing(1), Thing(2), Slotted(), Net(), make_counter()
slotted.value = 1
config = types.SimpleNamespace(size=2, inner=types.SimpleNamespace(depth=1))
stream = io.StringIO()
"""
REBOUND = "number, ratio, flag, label, state, spare, items, more, table, thing, partner, helper"
STATE = f"{REBOUND}, log, ordered, counts, seen, recent, slotted, net, tick, config, stream, Base.factor"

# Each field in braces is filled from its own list. `n`, `x`, `given` and `who` are the program's arguments.
GRAMMAR = {
    "atom": "n | number | 0 | 1 | 2 | -1 | 5 | {thing}.count | config.size | slotted.value | len({list}) | len({dict})",
    "int": """
        {atom} | {atom} | {atom} | {atom} + {int} | {atom} * {atom} % 7 | {int} // 2 | -{atom} | min({atom}, {atom})
        {list}[0] | {list}[-1] | {list}[{atom} % 2] | sum({list}) | max({list}, default=0) | {list}.count({atom})
        {dict}[{key}] | {dict}.get({key}, {atom}) | sum({dict}.values()) | counts[{key}] | len(seen) | sum(recent)
        {thing}.twice | {thing}.bump() | {thing}.scaled({atom}) | {thing}.factor | getattr({thing}, "extra", 0)
        config.inner.depth | tick({atom}) | helper({atom}) | helper({atom}, extra={atom}) | sum(each({list}))
        x.shape[0] | ({atom} if {bool} else {atom}) | int(ratio * 4) | len(label) | sum(i * {atom} for i in {list})
        sorted({list})[0] | (lambda: number)() | int({bool}) | math.floor(ratio) | next(iter({dict}.values()), 0)
    """,
    "bool": """
        flag | not flag | {atom} > {atom} | {atom} == {atom} | {atom} % 2 | {key} in {dict} | {atom} in {list}
        {atom} in seen | {list} is {list} | {thing} is {thing} | bool({list}) | hasattr({thing}, "extra")
        label == "a" | ratio < 1 | net.training | state is x | {list} == {list} | (flag and {bool})
    """,
    "tensor": """
        x | x | state | spare | {thing}.weight | x + {tensor} | x * {atom} | {tensor} - {atom} | x * ratio | net(x)
        helper(x) | {thing}.scaled(x) | x.clone() | state[:] | torch.full((3,), {atom}) * 1.0 | net.total
    """,
    "stored": "x | state | spare | {thing}.weight | net.total",
    "list": "items | items | more | given | {thing}.items",
    "dict": "table | table | ordered",
    "thing": "thing | thing | partner | who",
    "key": '"a" | "b" | "c" | label | {atom} % 2',
    "write": """
        number = {int} | number += {atom} | ratio = ratio * 2 % 3 | ratio = {atom} / 4 | flag = bool({bool})
        label = "ab"[{atom} % 2] | label = str({atom}) | state = {tensor} | spare = {tensor} | {stored}.add_({atom})
        {stored}[0] = {atom} | {thing}.weight = {tensor} | {thing}.weight += 1 | {list}.append({int}) | {list}.pop()
        {list}[0] = {int} | {list}.insert(0, {atom}) | {list}.extend([{atom}, 1]) | {list}.reverse() | {list}.sort()
        del {list}[:1] | {list}.clear() | {list}[1:] = [{atom}] | items += [{atom}] | items = {list} | more = {list}[:]
        more = [i + 1 for i in {list}] | {thing}.items = {list} | items, more = more, items | {dict}[{key}] = {int}
        {dict}[{key}] += 1 | {dict}.pop({key}, None) | del {dict}[{key}] | {dict}.setdefault({key}, {atom})
        {dict}.update(c={atom}) | table = dict({dict}) | table = {dict} | ordered.move_to_end({key}) | {dict}.popitem()
        counts[{key}] += 1 | seen.add({atom}) | seen.discard({atom}) | recent.append({atom}) | recent.rotate()
        {thing}.count = {int} | {thing}.twice = {atom} | {thing}.extra = {atom} | vars({thing}).pop("extra", 0)
        {thing}.factor = {atom} | Base.factor = {atom} | thing = {thing} | partner = Thing({atom})
        {thing}.bump({atom}) | slotted.value = {int} | config.size = {int}
        config.inner = types.SimpleNamespace(depth={atom})
        tick(1) | helper = other_helper | net.gain = {atom} | net.train(bool({bool})) | net.total = {tensor} * 1
        log.append(({atom}, {tensor})) | log.append({list}) | log.append(list({dict})) | log.append("%s" % {atom})
    """,
    "local": """
        n = {int} | x = {tensor} | x = x + {int} | given = {list} | who = {thing} | given = [{atom}, {atom}]
    """,
    "between": """
        {write} | {write} | {write} | {write} | {write} | {local} | {local} | n += 1 | x = x + 1 | number = 2.5
        Base.scaled = lambda self, value: value + 1 | helper.__defaults__ = ({atom},) | del slotted.value
        helper.__code__ = other_helper.__code__ | state = state.double() | tick = make_counter() | number = True
        net.register_forward_hook(lambda module, args, result: result + 1) | ratio = -0.0 | del Base.factor
    """,
    "result": "{int} | {tensor} | {tensor} | {list} | {thing} | {dict} | [{int}, {list}] | {bool}",
    "condition": "{bool} | {bool} | {bool} | {bool} | x.sum() > {atom}",
    "sequence": "{list}[:2] | range({atom} % 3) | list({dict}.values())[:2] | each({list})",
}
RULES = {
    name: [choice.strip() for line in text.strip().splitlines() for choice in line.split("|")]
    for name, text in GRAMMAR.items()
}


def expand(random, template):
    parts = string.Formatter().parse(template)
    return "".join(text + (expand(random, random.choice(RULES[field])) if field else "") for text, field, _, _ in parts)


def random_block(random, count, depth, may_fall_back):
    def inner():
        return ["    " + line for line in random_block(random, random.randint(1, 2), depth + 1, may_fall_back)]

    lines = []
    for _ in range(count):
        form = random.choice(["write"] * 6 + ["local"] * 3 + ["if", "if", "for", "try", "with", "file"] * (depth < 2))
        if form == "if":
            lines += [expand(random, "if {condition}:"), *inner(), "else:", *inner()]
        elif form == "for":
            lines += [expand(random, "for n in {sequence}:"), *inner()]
        elif form == "try":
            lines += ["try:", *inner(), "except (LookupError, AttributeError):", *inner()]
        elif form == "with":
            lines += [expand(random, "with {thing}:"), *inner()]
        elif form == "file" and may_fall_back:
            lines.append(expand(random, "stream.write(str({int}))"))
        else:
            lines.append(expand(random, "{local}" if form == "local" else "{write}"))
    return lines


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    changes: list[list[str]]  # what the caller does before each call
    options: dict

    def __str__(self):
        return f"{self.source}\n{self.options}\n{self.changes}"


def random_program(random):
    may_fall_back = random.random() < 0.15
    body = [f"global {REBOUND}", *random_block(random, random.randint(1, 5), 0, may_fall_back)]
    source = "\n    ".join(
        ["def program(x, n, given, who):", *body, expand(random, "return x * 2, {result}, {result}")]
    )
    changes = [[expand(random, "{between}") for _ in range(random.randrange(4))] for _ in range(random.randint(3, 6))]
    options = {
        "cache": random.choice(("auto", "auto", "auto", "constant values", "symbolic values")),
        "fallback": "eager" if may_fall_back else "error",
        "executors": None if random.random() < 0.1 else (),
    }
    return Program(source, changes, options)


def snapshot(value, seen):
    """Plain data for everything that a value reaches. An object that is met again is a reference to its first place."""
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) is tuple:
        return tuple(snapshot(item, seen) for item in value)
    if id(value) in seen:
        return f"object {list(seen).index(id(value))}"
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        first = seen.setdefault(("memory", value.untyped_storage().data_ptr()), value)
        return value.dtype, (value + 0).tolist(), list(seen).index(id(first))
    if isinstance(value, dict):
        return type(value), [(repr(key), snapshot(item, seen)) for key, item in value.items()]
    if isinstance(value, (list, collections.deque)):
        return type(value), [snapshot(item, seen) for item in value]
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, types.FunctionType):
        return value.__name__, snapshot(tuple(cell.cell_contents for cell in value.__closure__ or ()), seen)
    if isinstance(value, torch.nn.Module):
        return snapshot((value.total, value.gain, value.training), seen)
    if hasattr(value, "getvalue"):
        return value.getvalue()
    return type(value).__name__, snapshot(
        vars(value) if hasattr(value, "__dict__") else getattr(value, "value", None), seen
    )


class World:
    def __init__(self, source, prepare):
        self.names = {"__name__": "world"}
        exec(f"{WORLD}\n{source}\nx, n, given, who = torch.tensor([1.0, -2.0, 4.0]), 2, [5, 6], Thing(4)", self.names)
        self.function = prepare(self.names["program"])

    def call(self, changes):
        for change in changes:
            try:
                exec(change, self.names)
            except (LookupError, AttributeError, TypeError, RuntimeError):
                continue
        try:
            result = self.function(*(self.names[name] for name in ("x", "n", "given", "who")))
        except thunder.FallbackError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            result = type(error).__name__
        seen = {}
        names = [*STATE.replace("Base.factor", "vars(Base).get('factor')").split(", "), "x", "given", "who"]
        return {"result": snapshot(result, seen)} | {name: snapshot(eval(name, self.names), seen) for name in names}


def assert_matches_eager(program):
    plain = World(program.source, lambda function: function)
    compiled = World(program.source, thunder.jit(**program.options))
    with warnings.catch_warnings(action="ignore"):
        for number, changes in enumerate(program.changes):
            expected, actual = plain.call(changes), compiled.call(changes)
            for name in expected:
                assert actual[name] == expected[name], f"call {number}: {name} is {actual[name]}, not {expected[name]}"
    return compiled.function
