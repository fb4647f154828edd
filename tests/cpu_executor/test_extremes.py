"""Sizes that grow far beyond those that were traced, extreme values, signals and forks."""

import io
import multiprocessing
import signal

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import check
from support import strict
from trust.children import Child

from thunder_core.testing import claimed_lines
from thunder_cpu.processor import host

GROWING = {
    "a product with itself": lambda x: x.T @ x / len(x),
    "a product with a vector": lambda x: (x[:, 0] * 1) @ x / len(x),
    "attention": lambda x: F.scaled_dot_product_attention(x[None, :1] * 0, x[None], x[None]),
    "means": lambda x: torch.stack([x.mean(0), x.var(0), x.softmax(0).sum(0), (x * x).mean().expand(2)]),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_sum_that_was_traced_short_stays_exact_when_it_is_long(name):
    jitted = strict(GROWING[name])
    for length in (50, 70, 30_000, 3_000_000):
        x = torch.full((length, 2), 0.1)
        exact = GROWING[name](x.double())
        allowed = max(2 * (GROWING[name](x) - exact).abs().max(), 2e-5 * exact.abs().max())
        assert (jitted(x) - exact).abs().max() <= allowed, length
    assert claimed_lines(jitted, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"), [((200, 5), 0), ((5, 200), 1), ((70_000, 5), 0), ((5, 70_000), 1), ((3, 5), 0)]
)
def test_the_deviation_of_a_constant_is_zero(shape, dim, dtype):
    jitted = strict(lambda x: torch.std_mean(x * 1, dim))
    constants = torch.tensor([0.1, -7e30, 1e-30, 1234.567, 0], dtype=dtype)
    deviation, mean = jitted(constants.unsqueeze(dim).expand(shape).contiguous())
    assert not deviation.any() and torch.equal(mean, constants) and claimed_lines(jitted, "cpu")


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_a_deviation_neither_overflows_nor_underflows(scale):
    def program(x):
        return x / x.std()

    x, cotangent = (torch.randn(64) * scale).requires_grad_(), torch.randn(64)
    got, want = strict(program)(x), program(x.double())
    torch.testing.assert_close(got, want.float())
    torch.testing.assert_close(*(torch.autograd.grad(y, x, cotangent.to(y))[0] * scale for y in (got, want)))


OTHER_NANS = pytest.mark.xfail(not host().is_x86, reason="on Arm64 eager and we differ in which rows are NaN")


@pytest.mark.parametrize(
    "norm",
    [pytest.param(lambda x: F.layer_norm(x, (64,)), marks=OTHER_NANS), lambda x: F.group_norm(x, 1), F.instance_norm],
)
def test_a_norm_whose_variance_overflows_gives_what_eager_gives(norm):
    x = torch.randn(1, 2, 64) * 1e20
    torch.testing.assert_close(strict(lambda x: norm(x) + 1)(x), norm(x) + 1, equal_nan=True)


def test_a_result_holds_nothing_of_an_earlier_call():
    jitted = strict(lambda x: x * 2 + 1)
    for size, value in ((70_000, 0.0), (73_000, 123.0), (70_003, 0.0)):
        result = None
        result = jitted(torch.full((size,), value))
    torch.save(result, file := io.BytesIO())
    assert result.untyped_storage().nbytes() == result.nbytes and len(file.getvalue()) < result.nbytes + 4000


def exit_code_of_a_fork():
    torch.set_num_threads(2)
    jitted, x = strict(lambda x: ((x * 2 + 1).abs() * x + 3) * x / (x + 2) - (x * x + 1) / (x + 5)), torch.ones(20_000)
    jitted(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: (jitted(x), torch.ones(10**6).sin()))
    child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    return code, torch.get_num_threads(), jitted(x)[0].item()


def test_a_child_that_is_forked_after_a_kernel_has_used_threads_can_use_them():
    assert Child(exit_code_of_a_fork).result() == (0, 2, pytest.approx(5 / 3))


LONG = {
    "rows": lambda x, total: total.add_((x[:, None] - x).sin().sum(1).mean()),
    "a total": lambda x, total: total.add_((x[:, None] - x).sin().abs().sum()),
}


def interrupted(name, cache, error):
    """At this size it would take half an hour, so it returns only if it is interrupted."""
    jitted, total, handled = strict(LONG[name], cache=cache), torch.zeros(()), []
    if cache == "symbolic values":
        jitted(torch.zeros(9), total)

    def handler(number, frame):
        if frame.f_code.co_filename.startswith("<cpu_fusion"):
            handled.append(total.item())
            if len(handled) == 3:  # one that returns lets the kernel go on
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise error

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    with pytest.raises(error):
        jitted(torch.rand(2_000_000), total)
    return handled, total.item()


@pytest.mark.parametrize(
    ("cache", "error"), [("constant values", KeyboardInterrupt), ("symbolic values", TimeoutError)]
)
@pytest.mark.parametrize("name", LONG)
def test_a_signal_ends_a_long_kernel_before_it_writes(name, cache, error):
    assert Child(interrupted, name, cache, error).result(timeout=100) == ([0, 0, 0], 0)


def test_slices_change_no_bit(monkeypatch):
    def program(x):
        return x.sin().sum(), x.cos().sum(0), (x * 3).softmax(1)

    x = torch.randn(3000, 700)
    whole = strict(program)(x)
    monkeypatch.setattr("thunder_cpu.codegen.kernel_code.WORK_BETWEEN_SIGNALS", 10**6)
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())
    sliced = strict(program)
    assert all(map(torch.equal, sliced(x), whole))
    assert "thunder_handle_signals" in claimed_lines(sliced, "cpu")[0].sym.python_impl.llvm_ir


@pytest.mark.parametrize(("name", "value"), [("THUNDER_CPU_POOL_MB", "1G"), ("THUNDER_CPU_VECTOR_BITS", "avx2")])
def test_a_bad_setting_is_an_error_that_names_it(name, value):
    with pytest.raises(AssertionError, match=f"ValueError: {name} must be .*, not '{value}'"):
        Child(call_with_defaults, **{name: value}).result()


def call_with_defaults():
    import thunder

    thunder.jit(lambda x: x.sin() + 1)(torch.ones(3))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: x[i][:2] * 2,
        lambda x, i: (x[i] + 1).flatten()[:8].sum() + 1,
        lambda x, i: x.index_select(0, i)[i[:2]].sin(),
        lambda x, i: torch.cat([x, x[i]])[:5] * 2,
        lambda x, i: x.gather(1, i[None])[:, ::2].exp(),
        lambda x, i: (i // (i - 99))[:2] + 1,
    ],
)
def test_a_bad_element_raises_though_the_program_drops_it(program):
    x = torch.randn(4, 4)
    compiled = check(program, x, torch.tensor([0, 1, 2, 3]))
    with pytest.raises((IndexError, RuntimeError)) as eager:
        program(x, torch.tensor([0, 1, 2, 99]))
    with pytest.raises(eager.type):
        compiled(x, torch.tensor([0, 1, 2, 99]))
