"""What goes into a definition, the options, and what happens when nvFuser fails."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from gpu.fusers import NVFUSER, fuser_fixture, open_fuser
from gpu.relabelling import compile_for_cuda
from nvfuser_executor import stand_in
from support import leaf
from torch import randn

import thunder
from thunder_core.ir import layout
from thunder_core.testing import claimed_lines
from thunder_nvfuser import attention, definition

fuser = fuser_fixture(NVFUSER)
needs_nvfuser = pytest.mark.skipif(not stand_in.HAS_NVFUSER, reason="nvFuser is not installed: tox -e nvfuser")


@pytest.fixture
def standing_in():
    with open_fuser("nvfuser-stand-in") as opened:
        yield opened


def calls(fusion, *names):
    return [call for call in fusion.program.calls if call.name in names]


def test_equal_primitives_of_different_lines_are_computed_once(fuser):
    (fusion,) = fuser.fusions(fuser.check(lambda x: (x.softmax(1), x.log_softmax(1)), randn(4, 9)))
    assert [len(calls(fusion, name)) for name in ("max", "exp", "sum")] == [1, 1, 1]


def test_backward_recomputes_what_fuses(fuser):
    jitted = fuser.check(
        lambda x: (x @ x).sin().exp().cos() + 1, leaf(9, 9), unfused=None
    )  # the matmul's result is saved
    forward, backward, _ = fuser.fusions(jitted)  # the last adds the gradients of the two operands
    assert (len(forward.program.outputs), len(calls(backward, "exp"))) == (1, 1)


def test_an_input_that_only_lends_its_shape_is_dropped(fuser):
    (fusion,) = fuser.fusions(fuser.check(lambda x, y: torch.ones_like(x) * y, randn(4, 9), randn(4, 9)))
    assert [each.expression for each in fusion.program.inputs] == ["y"]


@pytest.mark.parametrize(("lossy_casts", "count"), [(True, 3), (None, 7)])
def test_chains_of_casts_collapse(fuser, lossy_casts, count):
    x = randn(9).bfloat16()
    jitted = fuser.check(lambda x, y: (x + y).sin() * x, x, x + 1, lossy_casts=lossy_casts, tolerance=2e-2)
    assert len(calls(*fuser.fusions(jitted), "cast")) == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_absolute_value_of_zero_is_positive(fuser, dtype):
    fuser.check(lambda x: 1 / x.abs(), torch.tensor([0.0, -0.0, -2.0, float("nan")], dtype=dtype))


def test_a_pointwise_update_is_stored_by_the_kernel_and_another_write_is_not(fuser):
    def stores(program, **options):
        (fusion,) = fuser.fusions(fuser.check(program, randn(6, 6), randn(6, 6), **options))
        return len(fusion.program.stores)

    assert stores(lambda x, y: x.add_(y.mul_(2).sin())) == 2
    assert stores(lambda x, y: x.add_(x.T.sin())) == 0
    assert stores(lambda x, y: (x.sin(), x.add_(y))) == 0
    assert stores(lambda x, y: (x.sin(), x.add_(y)), disable_inplace_copy_check=True) == 1


def test_equal_layers_share_a_definition(fuser):
    def program(x, w):
        for _ in range(3):
            x = (x @ w).sin() * 2
        return x

    jitted = fuser.check(program, randn(4, 4), randn(4, 4), unfused=None, tolerance=1e-4)
    assert len({id(fusion.definition) for fusion in fuser.fusions(jitted)}) == 1 < len(fuser.fusions(jitted))


@needs_nvfuser
def test_definitions_are_cached_by_layout_and_not_by_size(standing_in, monkeypatch):
    defined, define = [], definition.define
    monkeypatch.setattr(definition, "define", lambda *args: defined.append(args[1]) or define(*args))
    (fusion,) = standing_in.fusions(standing_in.check(lambda x: x.tan() * 3, randn(4, 6), cache="symbolic values"))
    for x in (randn(8, 9), randn(3, 5), randn(6, 4).T, randn(9, 5).T, randn(4, 8)[:, :6]):
        torch.testing.assert_close(fusion(x, *x.shape)[0], x.tan() * 3)
    assert defined == [(((True, True), (1, 0)),), (((True, True), (0, 1)),), (((False, True), (1, 0)),)]


@needs_nvfuser
def test_the_source_that_is_shown_makes_the_same_definition(standing_in):
    import nvfuser_direct

    (fusion,) = standing_in.fusions(
        standing_in.check(lambda x: x.masked_fill(x > 1, -torch.inf).softmax(0), randn(4, 6))
    )
    namespace = {"DataType": nvfuser_direct.DataType}
    exec(fusion.source, namespace)
    with nvfuser_direct.FusionDefinition() as again:
        namespace["define"](again, [{"contiguity": [True, True], "stride_order": [1, 0]}])
    assert repr(again) == repr(fusion.definition.real)


@needs_nvfuser
def test_a_dtype_that_nvfuser_promotes_otherwise_is_caught(standing_in, monkeypatch):
    monkeypatch.setattr("thunder_nvfuser.translation.accumulation_dtype", lambda dtype: dtype)
    with pytest.raises(thunder.FallbackError, match=r"gave DataType.Float of rank 1, where DataType.BFloat16"):
        standing_in.jit(lambda x: thunder.prims.sin(x))(randn(3).bfloat16())


OPTIONAL = {
    "nv_enable_linear": ("linear", lambda x, w: F.linear(x, w, w[0]).relu()),
    "nv_enable_matmul": ("matmul", lambda x, w: (x @ w).relu()),
    "nv_enable_scatter": ("scatter", lambda x, w: x.scatter(1, (w * 0).long()[:, :1], w[:, :1]).relu()),
    "nv_enable_shape_only_fusion": ("cat", lambda x, w: torch.cat([x.T, w])),
}


@pytest.mark.parametrize("option", OPTIONAL)
def test_what_is_behind_an_option(fuser, option):
    (name, program), args = OPTIONAL[option], (randn(5, 5), randn(5, 5))
    assert calls(*fuser.fusions(fuser.check(program, *args, tolerance=1e-5, **{option: True})), name)
    plain = fuser.jit(program)
    plain(*fuser.moved(args))
    assert not any(calls(fusion, name) for fusion in fuser.fusions(plain))


@pytest.mark.parametrize("training", [False, True])
def test_attention_is_behind_its_option_and_below_sdpa(training):
    def program(q):
        heads = (q * 2).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True) + 1

    def attends(**options):
        q = randn(2, 8, 4, 16).bfloat16().requires_grad_(training)
        fusions = compile_for_cuda(program, q, **options).fusions("nvfuser")
        return [call.name for fusion in fusions for call in calls(fusion, "sdpfa_fwd", "sdpfa_bwd")]

    assert attends(executors=["nvfuser"], nv_enable_sdpa=True) == ["sdpfa_fwd", "sdpfa_bwd"][: 1 + training]
    assert attends(executors=["nvfuser"]) == attends(executors=["sdpa", "nvfuser"], nv_enable_sdpa=True) == []


def test_attention_that_is_handed_over_fits_the_meta_kernels():
    q = torch.empty(2, 8, 4, 16, dtype=torch.float16, device="meta").transpose(1, 2)
    out, *saved = attention.forward.python_impl(q, q, q, 0.1, True, None)
    assert [(t.shape, t.dtype) for t in saved] == [((2, 4, 8), torch.float32), ((2,), torch.uint64), ((), torch.uint64)]
    for tensor in (out, *attention.backward.python_impl(out, q, q, q, out, *saved, 0.1, True, None)):
        assert (tensor.shape, tensor.stride()) == (q.shape, layout.contiguous_strides(q.shape))


def test_options_reach_execute(standing_in, monkeypatch):
    seen, execute = [], stand_in.Definition.execute
    monkeypatch.setattr(stand_in.Definition, "execute", lambda *args, **kw: seen.append(kw) or execute(*args, **kw))
    standing_in.check(lambda x: x.sin() + 1, randn(3), nv_enable_options=["fast_math"], nv_disable_options=["fma"])
    assert seen == [{"device": torch.device("cpu"), "_enable_options": ["fast_math"], "_disable_options": ["fma"]}]
    standing_in.check(lambda x: (x * x + 1).amax(), randn(3))
    assert seen[-1]["_disable_options"] == ["fma"]
    with pytest.raises(thunder.FallbackError, match="nv_enable_options takes a list of names"):
        standing_in.jit(lambda x: x.sin() + 1, nv_enable_options=[3])(randn(3))


@needs_nvfuser
@pytest.mark.parametrize(("name", "is_known"), [("fast_math", True), ("no_such_option", False)])
def test_nvfuser_itself_reads_the_options(standing_in, monkeypatch, name, is_known):
    """It checks their names before it sees that the tensors are not on a GPU."""
    monkeypatch.setattr(
        stand_in.Definition, "execute", lambda self, *args, **kw: self.real.execute(*args, **kw | {"device": 0})
    )
    with pytest.raises(thunder.FallbackError) as raised:
        standing_in.jit(lambda x: x.sin() + 1, nv_enable_options=[name], nv_disable_options=["fma"])(randn(3))
    nvfusers_own = str(raised.value.__cause__.__cause__)
    assert ("Unrecognized enable_option" in nvfusers_own) != is_known, nvfusers_own


@pytest.mark.parametrize("stage", ["define", "execute"])
def test_a_failure_hands_each_region_to_the_next_executor_with_one_warning(standing_in, monkeypatch, stage):
    def fail(*args, **kwargs):
        raise RuntimeError("no schedule")

    def program(x):
        return ((x + 1).sin() @ x).cos() * 2

    monkeypatch.setattr(definition if stage == "define" else stand_in.Definition, stage, fail)
    x, jitted = randn(4, 4), standing_in.jit(program, fallback="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close([jitted(x), jitted(x)], [program(x)] * 2)
    assert [(w.category, "no schedule" in str(w.message)) for w in caught] == [(thunder.FallbackWarning, True)]
    assert not thunder.compile_stats(jitted).fallbacks
    assert len(claimed_lines(jitted, "nvfuser")) == (0 if stage == "define" else 2)
    with pytest.raises(thunder.FallbackError, match="no schedule"):
        standing_in.jit(program)(x)


def test_running_out_of_memory_is_no_reason_to_give_up(standing_in, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    (fusion,) = standing_in.fusions(standing_in.check(lambda x: x.sin() + 1, randn(3)))
    monkeypatch.setattr(stand_in.Definition, "execute", fail)
    with pytest.raises(torch.OutOfMemoryError):
        fusion(randn(3))
