"""Whatever a name or a string holds, it is data: the generated code has the same form as for a plain one."""

import ast
import collections
import enum
import linecache
import types

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import strict
from torch import nn

import thunder

AWKWARD = [
    "it's", 'say "x"', "'''", '"""', "a\nraise SystemExit", "a\rb", "back\\", "#", "{0}", "{", "%s", "\x00", "\u2028",
    "\ud800", "größe", "名前", "ﬁ", "\U0001f600", " ", "1st", "_", "__", "x" * 5000, "lambda", "None", "__debug__",
]  # fmt: skip
TAKEN = [
    "torch", "prims", "ltorch", "t0", "s0", "args", "kwargs", "result", "type", "len", "float", "slice", "repr", "min",
    "bool", "isinstance", "CheckFailed", "cpu_fusion_0", "_arg0", "backward", "prologue", "tensors_match", "constant",
]  # fmt: skip


def traces_of(jitted):
    stats = thunder.compile_stats(jitted)
    return [*stats.last_prologue_traces, *stats.last_traces, *stats.last_backward_traces, *stats.last_epilogue_traces]


def form_of(jitted):
    """The kinds of statement in every stage, as it prints."""
    return [
        [type(node) for node in ast.walk(ast.parse(str(t))) if isinstance(node, ast.stmt)] for t in traces_of(jitted)
    ]


def as_data(text):
    """The text as a key, an attribute, a keyword, a value, and the name of a module, a parameter and classes."""
    name = f"m{text}".replace(".", "")
    layer = type(name.replace("\x00", "").encode(errors="replace").decode(), (nn.Linear,), {})(3, 3)
    layer.register_parameter(name, nn.Parameter(torch.ones(3)))
    model, holder = nn.ModuleDict({name: layer}), types.SimpleNamespace(**{text + "a": torch.ones(3)})
    choice, table = enum.Enum("Choice", {name: 1})[name], {text: 2.0, (text, 1): torch.full((3,), 3.0)}

    def program(x, label, which, **options):
        y = model[name](x) * getattr(model[name], name) * table[text] + table[text, 1] * options[name]
        y = y + getattr(holder, text + "a") * len(label) * which.value
        table[text + "!"] = label + "?"
        setattr(holder, text + "b", y.detach())
        return collections.OrderedDict({text: y, text + "c": f"{label!r}{label}"}), {text: {label}}

    x = torch.randn(3)
    expected, expected_state = program(x, text, choice, **{name: 2}), (dict(table), dict(vars(holder)))
    jitted = strict(program)
    for _ in range(2):
        del table[text + "!"], vars(holder)[text + "b"]
        actual = jitted(x, text, choice, **{name: 2})
        torch.testing.assert_close((actual[0][text], vars(holder)), (expected[0][text], expected_state[1]))
        assert (actual[0][text + "c"], actual[1], table[text + "!"]) == (
            expected[0][text + "c"],
            expected[1],
            text + "?",
        )
    assert thunder.cache_misses(jitted) == 1
    thunder.explain(jitted)
    return form_of(jitted)


@pytest.fixture(scope="module")
def plain_form():
    return as_data("plain")


@pytest.mark.parametrize("text", AWKWARD, ids=lambda text: ascii(text[:20]))
def test_awkward_text(text, plain_form):
    assert as_data(text) == plain_form


@seed(0)
@settings(max_examples=10, deadline=None, database=None)
@given(text=st.lists(st.sampled_from(AWKWARD[:-4]) | st.text(max_size=3), min_size=2, max_size=5).map("".join))
def test_random_text(text, plain_form):
    assert as_data(text) == plain_form


SOURCE = """
def {function}({argument}, table):
    {variable} = {argument}[1:].clamp(max=INFINITY) * table["scale"]
    table["last"] = {variable}.detach()
    return {variable}.sin() if {variable}.sum().item() > 0.5 else {variable}.exp()
"""


@pytest.mark.parametrize("name", [*TAKEN, "größe", "名前", "ﬁ", "_"])
def test_identifiers_that_generated_code_uses_too(name):
    namespace = {"INFINITY": float("inf")}
    exec(SOURCE.format(function=name, argument=name, variable="y"), namespace)
    exec(SOURCE.format(function="other", argument="x", variable=name), other := {"INFINITY": float("inf")})
    for function in (next(v for v in namespace.values() if isinstance(v, types.FunctionType)), other["other"]):
        jitted, x = strict(function, cache="symbolic values", executors=()), torch.rand(4, requires_grad=True)
        for scale in (3.0, -3.0):
            results = [f(x, {"scale": scale}) for f in (jitted, function)]
            torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


@pytest.mark.parametrize("text", AWKWARD[:12], ids=ascii)
def test_the_name_file_and_source_line_of_a_function(text, monkeypatch):
    def compiled(text):
        filename = f"/{text}.py".replace("\x00", "")
        monkeypatch.setitem(linecache.cache, filename, (1, None, [text] * 1000, filename))
        code = (lambda x: x.sin() * 2).__code__.replace(co_filename=filename, co_name=text, co_qualname=text)
        jitted, x = strict(types.FunctionType(code, {}), executors=()), torch.rand(3, requires_grad=True)
        with torch.profiler.profile():  # which has the backward name its source lines
            jitted(x).sum().backward()
        torch.testing.assert_close(x.grad, x.cos() * 2)
        return form_of(jitted)

    assert compiled(text) == compiled("plain")


@pytest.mark.parametrize("value", [10**400, -0.0, float("nan"), 1e400, 1j, b"'\n", "'", -(2**63)], ids=type)
def test_constants_that_do_not_print_as_themselves(value):
    table = {}

    def program(x, given):
        table[given] = given
        return x + 1, [given, {given: 1}]

    jitted = strict(program, executors=(), cache="constant values")
    for _ in range(2):
        result, (returned, keyed) = jitted(torch.ones(1), value)
        for copy in (returned, *keyed, *table.popitem()):
            assert type(copy) is type(value)
            assert copy == value if isinstance(value, int) else repr(copy) == repr(value)
    assert (result.item(), thunder.cache_misses(jitted)) == (2, 1)
