import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_core import IntegerProxy, Size, Trace
from thunder_core.ir.sizes import example, known_equal, minimum, size_max, size_min

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, size_min, size_max]
expressions = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)
values = st.fixed_dictionaries({"a": st.integers(2, 12), "b": st.integers(2, 12)})


def evaluate(expression, variables):
    if isinstance(expression, tuple):
        return expression[0](*(evaluate(operand, variables) for operand in expression[1:]))
    return variables.get(expression, expression)


def variables_of(trace, examples):
    trace.args = tuple(IntegerProxy(name, value, minimum=2) for name, value in examples.items())
    return {proxy.name: proxy.as_size() for proxy in trace.args}


@settings(max_examples=400, derandomize=True, deadline=None)
@given(expressions, expressions, st.sampled_from([operator.eq, operator.lt, operator.ge]), values, values)
def test_whatever_is_decided_holds_wherever_the_assumptions_do(left, right, compare, examples, others):
    trace = Trace()
    with trace.recording():
        variables = variables_of(trace, examples)
        try:
            a, b = evaluate(left, variables), evaluate(right, variables)
            truths = [evaluate(side, others) for side in (left, right)]
        except ZeroDivisionError:
            return
        answer = compare(a, b)
    assert example(a) == evaluate(left, examples)
    if all(eval(condition, dict(others)) for condition in trace.assumptions.conditions):
        assert answer == compare(*truths)
        assert eval(str(a), dict(others)) == truths[0]
        assert minimum(a) is None or minimum(a) <= truths[0]


def test_evident_facts_assume_nothing():
    trace = Trace()
    with trace.recording():
        a, b = variables_of(trace, {"a": 3, "b": 5}).values()
        assert a * b * 4 // (2 * a) == 2 * b
        assert a + b > 3
        assert a != 1
    assert trace.assumptions.conditions == {}


def test_an_equality_makes_two_sizes_one():
    trace = Trace()
    with trace.recording():
        past, total = variables_of(trace, {"a": 3, "b": 4}).values()
        assert not known_equal(past + 1, total)
        assert past + 1 == total
        assert known_equal(2 * total, 2 * past + 2)


def test_using_a_size_as_an_int_pins_it():
    trace = Trace()
    with trace.recording():
        (size,) = variables_of(trace, {"a": 3}).values()
        assert isinstance(size, Size) and not isinstance(size, int)
        assert [0] * size == [0, 0, 0]
    assert list(trace.assumptions.conditions) == ["a == 3"]
