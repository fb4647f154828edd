"""Eager's choice of kernel is recorded, guarded and followed. The CPU has a real choice, between flash and math."""

import pytest
import torch
import torch.nn.functional as F
from support import leaf, strict
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunder
from thunder_core.testing import claimed_lines
from thunder_torch_ops import private
from thunder_torch_ops.attention.choice import ATTENTION, Kernel, Switches, choice_of

MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION


@pytest.fixture(autouse=True)
def switches_are_left_as_they_were():
    before = Switches.current()
    yield
    after = Switches.current()
    before.set()
    assert after == before


def attend(q):
    return F.scaled_dot_product_attention(q, q.sin(), q)


def recorded(jitted):
    return [choice_of(line).kernel for line in thunder.last_traces(jitted)[0].body if line.sym.id == ATTENTION]


def penalty(out, q):
    (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    return torch.autograd.grad(grad.square().mean(), q)


def test_the_switches_are_pytorchs():
    assert {int(backend) for backend in SDPBackend.__members__.values()} - {-1} == set(Kernel)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert private.enabled_attention_kernels() == bytes([Kernel.EFFICIENT, Kernel.CUDNN])
        assert Switches.current().fused == [Kernel.CUDNN, Kernel.EFFICIENT]
    with Switches(bytes([Kernel.FLASH]), private.attention_order()).applied():
        assert (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()) == (True, False)


def test_each_set_of_switches_has_an_entry():
    jitted, q = strict(attend), leaf(2, 2, 8, 8)
    for backends, kernel in [([FLASH, MATH], Kernel.FLASH), ([MATH], Kernel.MATH)] * 2:
        with sdpa_kernel(backends):
            torch.testing.assert_close(jitted(q), attend(q))
        assert recorded(jitted) == [kernel]
        assert bool(claimed_lines(jitted, "sdpa")) == (kernel is Kernel.FLASH)
    assert thunder.cache_misses(jitted) == 2


def test_a_program_without_attention_is_not_guarded_on_them():
    jitted, x = strict(torch.sin), torch.ones(2)
    jitted(x)
    with sdpa_kernel(MATH):
        jitted(x)
    assert thunder.cache_misses(jitted) == 1


def in_a_block(q):
    with sdpa_kernel(MATH):
        return attend(q)


def with_priority(q):
    with sdpa_kernel([MATH], set_priority=True):
        return attend(q)


def with_a_switch(q):
    was_enabled = torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(False)
    out = attend(q)
    torch.backends.cuda.enable_flash_sdp(was_enabled)
    return out


def with_the_older_block(q):
    with torch.backends.cuda.sdp_kernel(enable_flash=False):
        return attend(q)


def through_aten(q):
    with sdpa_kernel(MATH):
        return torch.ops.aten.scaled_dot_product_attention(q, q.sin(), q)


def in_a_checkpoint(q):
    return torch.utils.checkpoint.checkpoint(in_a_block, q, use_reentrant=False)


decorated = sdpa_kernel(MATH)(attend)
ASKING_FOR_MATH = [in_a_block, with_priority, with_a_switch, with_the_older_block, through_aten, in_a_checkpoint]


@pytest.mark.filterwarnings("ignore:.*sdp_kernel:FutureWarning")
@pytest.mark.parametrize("program", [*ASKING_FOR_MATH, decorated])
def test_a_program_that_asks_for_math_has_a_second_derivative(program):
    jitted, q = strict(program), leaf(2, 2, 8, 8)
    for _ in range(2):
        torch.testing.assert_close(penalty(jitted(q), q), penalty(program(q), q), rtol=1e-4, atol=1e-4)
    assert (thunder.cache_misses(jitted), claimed_lines(jitted, "sdpa")) == (1, [])


@pytest.mark.parametrize("executors", [None, ()])
def test_the_second_derivative_may_be_taken_after_the_callers_block(executors):
    jitted, q = strict(attend, executors=executors), leaf(2, 2, 8, 8)
    jitted(q)
    with sdpa_kernel(MATH):
        got, want = jitted(q), attend(q)
    torch.testing.assert_close(penalty(got, q), penalty(want, q), rtol=1e-4, atol=1e-4)


def with_a_mask_of_rank_3(q):
    return F.scaled_dot_product_attention(q, q.sin(), q, torch.zeros(2, 8, 8))


@pytest.mark.parametrize("attention", [in_a_block, with_a_mask_of_rank_3])
def test_a_second_derivative_inside_the_program(attention):
    def program(q):
        return penalty(attention(q), q)

    q = leaf(2, 2, 8, 8)
    torch.testing.assert_close(strict(program)(q), program(q), rtol=1e-4, atol=1e-4)


def test_a_backend_that_is_an_argument_is_guarded():
    def program(q, backend):
        with sdpa_kernel(backend):
            return attend(q)

    jitted, q = strict(program), leaf(2, 2, 8, 8)
    for backend in (MATH, FLASH, SDPBackend(0)):
        jitted(q, backend)
        assert recorded(jitted) == [int(backend)]


@pytest.mark.filterwarnings("ignore::UserWarning")  # before 2.14, PyTorch also warns of each kernel
def test_a_kernel_that_cannot_take_the_call_raises_eagers_error():
    def program(q):
        with sdpa_kernel(FLASH):
            return F.scaled_dot_product_attention(q, q, q[..., :4])  # flash needs heads of one size

    for function in (program, thunder.jit(program)):
        with pytest.raises(RuntimeError, match=r"No available kernel|No viable backend"):
            function(leaf(2, 2, 8, 8))


def test_a_switch_that_the_program_leaves_set_is_set_by_each_call():
    def program(q):
        torch.backends.cuda.enable_flash_sdp(False)
        return attend(q)

    jitted = strict(program)
    for _ in range(2):
        jitted(leaf(2, 2, 8, 8))
        assert not torch.backends.cuda.flash_sdp_enabled()
        torch.backends.cuda.enable_flash_sdp(True)
    assert (thunder.cache_misses(jitted), recorded(jitted)) == (1, [Kernel.MATH])


def test_the_choice_is_made_for_what_autocast_casts(monkeypatch):
    dtypes, choose = [], private.choose_attention_kernel
    monkeypatch.setattr(
        private, "choose_attention_kernel", lambda *args, **kw: dtypes.append(args[1].dtype) or choose(*args, **kw)
    )
    with torch.autocast("cpu", torch.bfloat16):
        strict(lambda q: F.scaled_dot_product_attention(q.bfloat16(), key=q, value=q))(leaf(2, 2, 8, 8))
    assert dtypes == [torch.bfloat16]
