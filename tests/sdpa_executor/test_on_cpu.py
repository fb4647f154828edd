"""The flash kernel for CPUs really runs, so these compare values and gradients with eager's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, strict

import thunder
from thunder_core.testing import check_executor, claimed_lines

attend = F.scaled_dot_product_attention


def claimed(jitted):
    return [line.sym.name for line in claimed_lines(jitted, "sdpa")]


def reasons(jitted):
    return " ".join(operation.declined.get("sdpa", "") for operation in thunder.explain(jitted).forward)


def inputs(queries=5, keys=7, heads=4, key_heads=4, size=8, dtype=torch.float32):
    return leaf(2, heads, queries, size, dtype=dtype), *(leaf(2, key_heads, keys, size, dtype=dtype) for _ in "kv")


def compare(*args, **options):
    jitted = check_executor("sdpa", lambda *tensors: attend(*tensors, **options), *args)
    assert claimed(jitted) == ["sdpfa_gradfwd", "sdpfa_bwd"]
    return jitted


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtypes(dtype):
    compare(*inputs(dtype=dtype))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}, {"is_causal": True, "enable_gqa": True}])
def test_options(options):
    compare(*inputs(key_heads=2 if "enable_gqa" in options else 4, size=5), **options)


@pytest.mark.parametrize("shape", [(5, 7), (4, 5, 7), (2, 1, 1, 7), (1, 4, 5, 1), (2, 4, 5, 7)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks(shape, is_boolean):
    compare(*inputs(), torch.rand(shape) > 0.3 if is_boolean else torch.randn(shape))


def test_a_row_that_attends_to_nothing_gives_zeros():
    mask = torch.ones(5, 7, dtype=torch.bool).index_fill(0, torch.tensor(2), False)
    assert compare(*inputs(), mask)(*inputs(), mask)[:, :, 2].count_nonzero() == 0


def test_features_that_are_not_adjacent():
    def program(q, k, v, mask):
        return attend(q.transpose(2, 3), k.transpose(2, 3), v[..., ::2], mask.T)

    args = leaf(2, 4, 8, 5), leaf(2, 4, 8, 7), leaf(2, 4, 7, 16), torch.randn(7, 5)
    assert claimed(check_executor("sdpa", program, *args)) == ["sdpfa_gradfwd", "sdpfa_bwd"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)])
def test_the_result_has_eagers_strides(order):
    def program(q):
        return attend(*[q.permute(order)] * 3)

    x = leaf(2, 3, 4, 8)
    assert check_executor("sdpa", program, x)(x).stride() == program(x).stride()


def test_a_training_step_copies_nothing(monkeypatch):
    def program(qkv):
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        return attend(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    jitted, x = strict(program, executors=["sdpa"]), leaf(2, 6, 3, 4, 8)
    jitted(x).sum().backward()
    for copying in ("new_empty_strided", "clone"):
        monkeypatch.setattr(torch.Tensor, copying, lambda *args, **kwargs: pytest.fail("it copied"))
    entry = thunder.compile_stats(jitted).last_entry
    entry.computation(x).backward(torch.randn(2, 6, 32))
    assert claimed(jitted) == ["sdpfa_gradfwd", "sdpfa_bwd"]


def test_the_scores_are_not_saved():
    saved = []
    jitted = strict(attend_causally, executors=["sdpa"])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(tuple(t.shape)) or t, lambda t: t):
        jitted(*inputs(queries=64, keys=64))
    assert sorted(saved) == [(2, 4, 64), *[(2, 4, 64, 8)] * 4]


def attend_causally(q, k, v):
    return attend(q, k, v, is_causal=True)


def test_symbolic_lengths_compile_once():
    jitted = strict(attend_causally, executors=["sdpa"], cache="symbolic values")
    for queries, keys in ((5, 7), (9, 6), (33, 40)):
        args = inputs(queries, keys)
        got, want = jitted(*args), attend_causally(*args)
        torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), args)) for out in (got, want)))
    assert (thunder.cache_misses(jitted), claimed(jitted)) == (1, ["sdpfa_gradfwd", "sdpfa_bwd"])


def test_a_checkpoint_attends_again():
    def program(q, k, v):
        return torch.utils.checkpoint.checkpoint(lambda: attend(q.sin(), k, v).cos(), use_reentrant=False) * 2

    assert claimed(check_executor("sdpa", program, *inputs())) == ["sdpfa_gradfwd", "sdpfa_gradfwd", "sdpfa_bwd"]


def test_a_gradient_inside_the_program():
    def program(q, k, v):
        return torch.autograd.grad(attend(q, k, v).square().sum(), (q, k, v))

    assert "sdpfa_bwd" in claimed(check_executor("sdpa", program, *inputs()))


def test_double_backward_is_eagers():
    def penalty(function, args):
        (grad,) = torch.autograd.grad(function(*args).square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), args)

    jitted, args = strict(attend_causally, executors=["sdpa"]), inputs()
    for function in (attend_causally, jitted):
        with pytest.raises(RuntimeError, match=r"derivative for .*flash_attention_for_cpu_backward is not implemented"):
            penalty(function, args)
    assert claimed(jitted) == ["sdpfa_gradfwd", "sdpfa_bwd"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(penalty(jitted, args), penalty(attend_causally, args), rtol=1e-4, atol=1e-4)
    assert claimed(jitted) == []


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ([(4, 5, 8)] * 3, "rank 4"),
        ([(2, 4, 5, 8), (1, 4, 5, 8), (1, 4, 5, 8)], "do not broadcast"),
        ([(2, 4, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)], "enable_gqa"),
        ([(2, 4, 5, 8), (2, 4, 5, 8), (2, 4, 5, 4)], "heads of one size"),
    ],
)
def test_what_it_declines_is_still_right(shapes, reason):
    args = [leaf(*shape) for shape in shapes]
    assert claimed(assert_like_eager(attend_causally, *args, executors=["sdpa"])) == []
    jitted = assert_like_eager(attend_causally, *(arg.detach() for arg in args), executors=["sdpa"])
    assert reason in reasons(jitted)


def test_dropout_and_learned_masks_are_left_to_pytorch():
    dropping = functools.partial(attend, dropout_p=0.5)
    assert claimed(assert_like_eager(lambda *args: dropping(*args), *inputs(), executors=["sdpa"])) == []
    assert claimed(assert_like_eager(lambda *args: attend(*args), *inputs(), leaf(5, 7), executors=["sdpa"])) == []


def test_inference_goes_to_a_fuser_that_can_take_it():
    short, long = ([t.detach() for t in inputs(length, length)] for length in (8, 1100))
    assert claimed(assert_like_eager(attend_causally, *short, executors=["sdpa"])) == ["sdpfa_gradfwd"]
    assert claimed(assert_like_eager(attend_causally, *long, executors=["sdpa", "cpu"])) == ["sdpfa_gradfwd"]
    fused = assert_like_eager(attend_causally, *short, executors=["sdpa", "cpu"])
    assert (claimed(fused), len(claimed_lines(fused, "cpu"))) == ([], 1)
    assert "cpu fuses attention" in reasons(fused)
