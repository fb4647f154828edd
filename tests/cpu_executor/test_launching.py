"""A kernel trusts nothing about its arguments."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import check, fusions

import thunder
from thunder_cpu import private
from thunder_cpu.codegen import kernel_code


def kernel_of(program, *arguments):
    (fusion,) = fusions(check(program, *arguments))
    return fusion


def affine(x):
    return x * 2 + 1


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(7, 5).T,
        lambda: torch.randn(5, 14)[:, ::2],
        lambda: torch.randn(7).expand(5, 7),
        lambda: torch.randn(5, 7, dtype=torch.complex64).conj().imag,
        lambda: torch._efficientzerotensor((5, 7)),
        lambda: torch.randn(5, 7).as_subclass(Subclass),
    ],
    ids=["transposed", "gaps", "repeated", "negated", "without memory", "subclass"],
)
def test_an_unexpected_layout_gives_the_right_answer(make):
    x = make()
    (result,) = kernel_of(affine, torch.randn(5, 7))(x)
    torch.testing.assert_close(result, affine(x))


def test_a_tensor_that_was_expected_to_repeat_need_not():
    x = torch.randn(5, 7)
    torch.testing.assert_close(kernel_of(affine, torch.randn(7).expand(5, 7))(x)[0], affine(x))


def test_a_write_reaches_a_tensor_of_unexpected_layout():
    base = torch.ones(7, 10)
    kernel_of(lambda x: x.mul_(2).add_(1) is None, torch.randn(5, 7))(base.T[::2])
    assert base[0].tolist() == [3, 1] * 5


@pytest.mark.parametrize(
    "wrong", [torch.ones(5, 6), torch.ones(35), torch.ones(5, 7).half(), torch.ones(5, 7, device="meta"), 1.0]
)
def test_another_shape_dtype_or_device_is_refused(wrong):
    with pytest.raises(RuntimeError, match="was compiled for"):
        kernel_of(affine, torch.randn(5, 7))(wrong)


def test_a_write_bumps_the_version():
    x = torch.ones(9)
    kernel_of(lambda x: x.mul_(2).add_(1) is None, x)(x)
    assert x._version == 1


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_a_bad_index_raises(bad):
    table = torch.randn(4, 9)
    fusion = kernel_of(lambda index, table: F.embedding(index, table) + 1, torch.tensor([3, 0]), table)
    with pytest.raises(IndexError, match="out of range"):
        fusion(torch.tensor([1, bad]), table)


def test_a_size_that_turns_out_zero():
    def program(x, start):
        return (x[start:] * 2).sum(0) + 1

    compiled, x = thunder.jit(program, cache="symbolic values", fallback="error"), torch.randn(6, 9)
    for start in (2, 5, 6):
        torch.testing.assert_close(compiled(x, start), program(x, start))
        assert fusions(compiled)


def test_threads_may_share_a_kernel():
    def program(x):
        return (x - x.mean(0)).softmax(-1)

    inputs = list(torch.randn(8, 300, 301))
    fusion = kernel_of(program, inputs[0])
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda x: [fusion(x)[0] for _ in range(5)][-1], inputs))
    torch.testing.assert_close(results, [program(x) for x in inputs])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_and_compiles_kernels():
    x = torch.randn(300, 301)
    compiled = check(affine, x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)  # as a DataLoader's worker does
            torch.testing.assert_close(compiled(x), affine(x))
            check(lambda x: x.exp() - 3, x)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_equal_regions_share_a_kernel_that_goes_with_its_last_user():
    first, second = (kernel_of(program, torch.randn(11)) for program in (lambda a: a * 5 - 7, lambda b: b * 5 - 7))
    assert first is second
    reference = weakref.ref(first)
    del first, second
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("guard_zones")
def test_guard_zones_catch_a_stray_write(monkeypatch):
    monkeypatch.setattr(kernel_code, "bytes_of", lambda buffer: buffer.size * buffer.dtype.itemsize - 4)
    compiled = thunder.jit(lambda x: x - x.sum(1, keepdim=True), fallback="error")
    with pytest.raises((AssertionError, thunder.FallbackError), match="guard zone"):
        compiled(torch.ones(5, 9))


def test_the_private_api_is_as_we_take_it_to_be():
    assert private.tensor_layout() is not None
    tensor = private.empty_strided((2, 3), (1, 2), torch.float16)
    assert (tensor.stride(), tensor.dtype, private.is_plain(tensor)) == ((1, 2), torch.float16, True)
    storage = tensor.untyped_storage()
    before, _ = private.storage_references(storage)
    view = private.view_of(tensor, (6,), (1,))
    assert (view.data_ptr(), view._base) == (tensor.data_ptr(), None)
    assert private.storage_references(storage)[0] == before + 1
    assert not private.is_copy_on_write(tensor)


def test_a_tensor_that_a_kernel_cannot_write_gets_only_the_programs_writes():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ == "copy_" and isinstance(args[0], cls):
                written.append(args[0].numel())
            return super().__torch_function__(function, types, args, kwargs)

    def program(buffer, x):
        buffer[1] = x * 2 + 1

    written, x = [], torch.randn(7)
    fusion = kernel_of(program, torch.zeros(5, 7), x)
    buffer = torch.zeros(5, 7).as_subclass(Watched)
    fusion(x, buffer)
    assert written == [7]
    assert buffer.tolist() == [[0] * 7, (x * 2 + 1).tolist(), *[[0] * 7] * 3]
