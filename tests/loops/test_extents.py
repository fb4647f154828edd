import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_loops.ir.extents import Unknown, exact_quotient, extent_of, known_at_most, value_of

n, m = (extent_of(Unknown(name, 5, is_positive=True)) for name in "nm")
shift = extent_of(Unknown("shift", 5))

polynomials = st.recursive(
    st.sampled_from([n, m, shift]) | st.integers(-3, 3),
    lambda parts: st.builds(lambda a, b: a + b, parts, parts) | st.builds(lambda a, b: a * b, parts, parts),
    max_leaves=6,
)
calls = st.fixed_dictionaries({"n": st.integers(1, 4), "m": st.integers(1, 4), "shift": st.integers(-4, 4)})
repeatable = settings(derandomize=True, deadline=None, database=None)


def test_what_cancels_is_an_int():
    assert (n + 2) * m - m * n - 2 * m + 7 == 7


@pytest.mark.parametrize(("low", "high"), [(1, n), (m, n * m), (n + m - 1, n * m), (shift, shift + n)])
def test_evident_bounds_are_known(low, high):
    assert known_at_most(low, high)


@repeatable
@given(polynomials, polynomials, calls)
def test_a_known_bound_holds_on_every_call(low, high, values):
    assert not known_at_most(low, high) or value_of(low, values) <= value_of(high, values)


@repeatable
@given(polynomials, polynomials.filter(lambda divisor: divisor != 0))
def test_division_undoes_multiplication(quotient, divisor):
    assert exact_quotient(quotient * divisor, divisor) == quotient


@repeatable
@given(polynomials, calls)
def test_an_extent_prints_as_python(extent, values):
    assert eval(f"2 * {extent}", {}, values) == 2 * value_of(extent, values)


def test_an_inexact_quotient_is_none():
    assert [exact_quotient(*pair) for pair in ((n + 1, n), (3 * n, 2), (n, m), (n, 0))] == [None] * 4
