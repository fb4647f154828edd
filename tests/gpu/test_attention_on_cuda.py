"""The attention executors on a device, against attention written out in float64."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from gpu.fusers import available
from support import strict
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunder
from thunder_core.testing import claimed_lines

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def inputs(dtype=torch.bfloat16, size=64, keys=128, key_heads=4):
    """Laid out as a model's projections give them."""
    shapes = (2, 128, 4, size), *[(2, keys, key_heads, size)] * 2
    return [torch.randn(shape, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_() for shape in shapes]


def lower_triangle(keys=128, diagonal=0):
    return torch.ones(128, keys, dtype=torch.bool, device="cuda").tril(diagonal)


def learned_mask():
    return torch.randn(4, 128, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)


CASES = {
    "plain": ("cudnn sdpa nvfuser", inputs, {}),
    "causal": ("cudnn sdpa nvfuser", lambda: inputs(torch.float16), {"is_causal": True, "scale": 0.1}),
    "causal, with more keys": ("cudnn sdpa", lambda: inputs(keys=192), {"is_causal": True}),
    "grouped": ("cudnn sdpa", lambda: inputs(key_heads=2), {"enable_gqa": True}),
    "mask": ("cudnn sdpa", lambda: [*inputs(), lower_triangle()], {}),
    "a row that attends to nothing": ("cudnn", lambda: [*inputs(), lower_triangle(diagonal=-1)], {}),
    "mask of odd width": ("sdpa", lambda: [*inputs(keys=77, key_heads=2), lower_triangle(77)], {"enable_gqa": True}),
    "learned mask": ("sdpa", lambda: [*inputs(), learned_mask()], {}),
    "padded heads": ("sdpa", lambda: inputs(size=27), {}),
    "float32": ("sdpa", lambda: inputs(torch.float32, size=30), {}),
}


def jitted_for(executor, program, **options):
    return strict(program, executors=[available(executor)], nv_enable_sdpa=True, **options)


@pytest.mark.parametrize(("executor", "name"), [(ex, name) for name, case in CASES.items() for ex in case[0].split()])
def test_values_and_gradients(executor, name):
    _, make_arguments, options = CASES[name]

    def program(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    def observed(function, args):
        out = function(*args)
        return out, *torch.autograd.grad(out, [arg for arg in args if arg.requires_grad], cotangent.to(out.dtype))

    args, jitted = make_arguments(), jitted_for(executor, program)
    cotangent, tolerance = torch.randn_like(args[0]), TOLERANCES[args[0].dtype]
    exact = [arg.detach().double().requires_grad_() if arg.requires_grad else arg for arg in args]
    got = observed(jitted, args)
    torch.testing.assert_close(got, observed(program, exact), rtol=tolerance, atol=tolerance, check_dtype=False)
    assert got[0].stride() == program(*args).stride()
    assert len(claimed_lines(jitted, executor)) == 2
    assert not any(line.sym.name.endswith("with_graph") for line in claimed_lines(jitted, "torch"))


OPERATORS = {
    SDPBackend.FLASH_ATTENTION: ["sdpfa_gradfwd", "sdpfa_bwd"],
    SDPBackend.EFFICIENT_ATTENTION: ["sdpea_gradfwd", "sdpea_bwd"],
    SDPBackend.CUDNN_ATTENTION: ["sdpca_gradfwd", "sdpca_bwd"],
    SDPBackend.MATH: [],
}


def attend(*tensors):
    return F.scaled_dot_product_attention(*tensors)


def preferring(backend):
    others = [other for other in OPERATORS if other != backend]
    return contextlib.nullcontext() if backend is None else sdpa_kernel([backend, *others], set_priority=True)


@pytest.mark.parametrize("backend", [None, *OPERATORS])
@pytest.mark.parametrize("has_mask", [False, True])
def test_sdpa_runs_eagers_kernel(backend, has_mask):
    """The same kernel gives the same bits. The mask's first row attends to nothing, which kernels treat differently."""
    args = [*inputs(), *([lower_triangle(diagonal=-1)] if has_mask else [])]
    jitted = jitted_for("sdpa", attend)
    with preferring(backend):
        got, want = jitted(*args), attend(*args)
        chosen = SDPBackend(torch._fused_sdp_choice(*args))
    assert [line.sym.name for line in claimed_lines(jitted, "sdpa")] == OPERATORS[chosen]
    assert torch.equal(got, want)
    cotangent = torch.randn_like(want)
    grads = (torch.autograd.grad(out, args[:3], cotangent) for out in (got, want))
    torch.testing.assert_close(*grads, rtol=3e-2, atol=3e-2)
    assert thunder.cache_misses(jitted) == 1


def test_cudnn_takes_cotangents_of_different_layouts():
    args = inputs()
    jitted = jitted_for("sdpa", attend)
    with preferring(SDPBackend.CUDNN_ATTENTION):
        out = jitted(*args)
    cotangent = torch.randn_like(out)
    grads = (torch.autograd.grad(out, args, each, retain_graph=True) for each in (cotangent, cotangent.contiguous()))
    torch.testing.assert_close(*grads, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("executor", ["cudnn", "sdpa"])
@pytest.mark.parametrize(("queries", "keys", "has_mask"), [(200, 200, False), (704, 704, True), (1, 128, False)])
def test_very_low_scores_give_finite_gradients(executor, queries, keys, has_mask):
    q, k, v = (torch.randn(1, 2, n, 64, dtype=torch.bfloat16, device="cuda") / 10 for n in (queries, keys, keys))
    q[..., 0] = 1.0
    k[..., 0] = -960.0
    mask = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril() if has_mask else None
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = strict(attend, executors=[available(executor), "sdpa"])(*leaves, mask)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out, leaves, torch.ones_like(out)))


def test_deterministic_mode_is_guarded():
    args = inputs()
    jitted = jitted_for("sdpa", attend)
    with preferring(SDPBackend.CUDNN_ATTENTION):
        jitted(*args)
        torch.use_deterministic_algorithms(True)
        try:
            jitted(*args)
        finally:
            torch.use_deterministic_algorithms(False)
    assert [line.sym.name for line in claimed_lines(jitted, "sdpa")] == OPERATORS[SDPBackend.FLASH_ATTENTION]


@pytest.mark.parametrize("use_cudagraphs", [False, True])
@pytest.mark.parametrize(
    ("executor", "dtype"),
    [("cudnn", torch.float16), ("sdpa", torch.float16), ("sdpa", torch.float32), ("nvfuser", torch.float16)],
)
def test_dropout_has_one_mask_in_both_directions(executor, dtype, use_cudagraphs):
    """With the identity for values, the result is the matrix of weights, and so is the gradient of the values."""

    def program(q, k, v):
        return F.scaled_dot_product_attention(q / 8, k, v, dropout_p=0.25) * 1

    jitted, results = jitted_for(executor, program, use_cudagraphs=use_cudagraphs), []
    q, k, _ = inputs(dtype, size=128)
    identity = torch.eye(128, dtype=dtype, device="cuda").repeat(2, 4, 1, 1).requires_grad_()
    for _ in range(4):
        results.append(jitted(q, k, identity))
        (grad,) = torch.autograd.grad(results[-1], identity, identity.detach())
        assert torch.equal(grad.mT == 0, results[-1] == 0)
        assert abs((results[-1] == 0).float().mean() - 0.25) < 0.01
    assert len(torch.stack(results).detach().unique(dim=0)) == 4
    assert claimed_lines(jitted, executor)


@pytest.mark.parametrize("executor", ["cudnn", "sdpa"])
def test_an_argument_at_an_odd_address(executor):
    jitted = jitted_for(executor, lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    q, k, v = (tensor.detach().contiguous() for tensor in inputs())
    shifted = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    assert torch.equal(jitted(q, k, v), jitted(shifted, k, v))
    assert (thunder.cache_misses(jitted), len(claimed_lines(jitted, executor))) == (1, 1)


def test_cudnn_runs_on_the_current_stream():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    jitted, (q, k, v), stream = jitted_for("cudnn", program), (t.detach() for t in inputs()), torch.cuda.Stream()
    want, late, busy = jitted(q, k, v), torch.zeros_like(q), torch.randn(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        busy @ busy @ busy  # on another stream, attention would read the query before it is there
        got = jitted(late.copy_(q), k, v)
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    assert (thunder.cache_misses(jitted), len(claimed_lines(jitted, "cudnn"))) == (1, 1)
