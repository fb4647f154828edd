"""What autograd lets a caller see, and what forward saves."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, names, runners, strict
from torch.utils.checkpoint import checkpoint

import thunder
from thunder.core.vjp_utils import get_saved_for_backward_tensors
from thunder_autodiff import private
from thunder_core import transform


def saved_bytes(function, *args):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*args)
    return sum(size for pointer, size in storages.items() if pointer not in {arg.data_ptr() for arg in args})


def test_cheap_work_is_recomputed_and_products_are_not():
    def program(x, w):
        h = x @ w
        return (h.sin() * h.cos().exp()).tanh().sum()

    args = leaf(64, 64), leaf(64, 64)
    jitted = assert_like_eager(program, *args, tolerance=1e-4)
    assert saved_bytes(jitted, *args) == 64 * 64 * 4 < saved_bytes(program, *args)
    backward = thunder.last_backward_traces(jitted)
    assert sum(leaf.sym.name == "matmul" for line in backward[0].body for leaf in line.leaves()) == 2
    assert "cpu" in runners(backward[-1])
    assert backward[0].args[0] == list(get_saved_for_backward_tensors(thunder.last_traces(jitted)[-1]))
    with pytest.raises(RuntimeError, match="not made by autodiff"):
        get_saved_for_backward_tensors(thunder.last_traces(jitted)[0])


@pytest.mark.parametrize("executors", [(), None])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_inputs(executors, reentrant):
    def block(x, w):
        return F.gelu(F.layer_norm(x, (64,)) @ w) @ w

    def program(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, use_reentrant=reentrant)
        return x

    x, w = leaf(48, 64), (torch.randn(64, 64) / 8).requires_grad_()
    jitted = strict(program, executors=executors)
    assert saved_bytes(jitted, x, w) == 2 * 48 * 64 * 4
    jitted(x, w).sum().backward()
    got, x.grad, w.grad = (x.grad, w.grad), None, None
    program(x, w).sum().backward()
    torch.testing.assert_close(got, (x.grad, w.grad), rtol=1e-4, atol=1e-4)


def test_backward_uses_forwards_dropout_mask():
    x = torch.ones(5000, requires_grad=True)
    y = strict(lambda x: F.dropout(x * 3, 0.5) + 0)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    y.sum().backward()
    assert torch.equal(x.grad, y) and torch.equal(slope, y)


def test_independent_results_have_their_own_backward():
    a, b = leaf(3), leaf(3)
    p, q = strict(lambda a, b: (a.exp().sum(), b.sin().sum()))(a, b)
    p.backward()
    assert b.grad is None
    q.backward()
    torch.testing.assert_close((a.grad, b.grad), (a.detach().exp(), b.detach().cos()))


def test_a_missing_cotangent_is_not_a_zero():
    def program(x):
        h = x * 2
        return h.sqrt(), h + 1

    x = torch.zeros(3, requires_grad=True)
    strict(program)(x)[1].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_gradient_between_results_that_share_an_intermediate():
    def program(x):
        h = x.exp()
        features = h.tanh()
        return features, (features * h).sum()

    x = leaf(4)
    grads = [torch.autograd.grad(loss, (features, x)) for features, loss in (strict(program)(x), program(x))]
    torch.testing.assert_close(*grads)


def test_the_caller_may_overwrite_what_eager_does_not_save():
    def program(h, target):
        logits = (h + 1).sin() * 2
        return logits, F.cross_entropy(logits, target)

    grads = []
    for function in (strict(program), program):
        torch.manual_seed(0)
        x = leaf(4, 50)
        h = x * 1
        logits, loss = function(h, torch.arange(4))
        h.zero_()
        logits.detach().zero_()
        grads += torch.autograd.grad(loss, x)
    torch.testing.assert_close(*grads)


def test_overwriting_what_is_saved_raises():
    x = leaf(3) * 1
    y = strict(torch.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("layout", [lambda g: g, lambda g: g.T.contiguous().T, lambda g: g[:1].expand(20, 20)])
def test_cotangents_of_any_stride_are_left_alone(layout):
    x, cotangent = leaf(20, 20), layout(torch.randn(20, 20))
    before = cotangent.clone()
    (slope,) = torch.autograd.grad(strict(lambda x: x.sin() + x)(x), x, cotangent)
    torch.testing.assert_close(slope, before * (x.detach().cos() + 1))
    assert torch.equal(cotangent, before)


def test_opaque_operators_keep_eagers_constants_and_nones():
    def program(a, target):
        permutation, lower, _ = torch.linalg.lu(a)
        return permutation, lower, F.hinge_embedding_loss(a, target)

    jitted = assert_like_eager(program, leaf(3, 3), torch.ones(3, 3, requires_grad=True))
    assert not jitted(leaf(3, 3), leaf(3, 3))[0].requires_grad


def test_half_precision_training_with_a_scaler():
    def train(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 3)
        )
        compiled, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(compiled(torch.randn(5, 8)), torch.randint(3, (5,)))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), list(model.parameters())

    actual, expected = train(strict), train(lambda model: model)
    assert actual[0] == expected[0] < 2.0**20
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=2e-3)


def test_a_second_order_step_fuses_whole():
    def residual(x, w):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((x * w).tanh().sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + x).square().mean()

    jitted = assert_like_eager(residual, torch.randn(100), leaf(100))
    for traces in (thunder.last_traces(jitted), thunder.last_backward_traces(jitted)):
        assert [name for name in names(traces[-1]) if "fusion" in name] == ["cpu_fusion_0"]


def test_backward_lines_carry_their_forward_line():
    def program(x):
        y = x.sin()
        return y @ y

    jitted = strict(program, executors=())
    jitted(leaf(3, 3))
    lines = {line.sym.name: line.location.text for line in thunder.last_backward_traces(jitted)[-1].body}
    assert lines["cos"] == "y = x.sin()" and lines["matmul"] == "return y @ y"


def test_the_profiler_shows_the_source_line_of_backward_work():
    def program(x):
        return x.sin() @ x

    jitted, x = strict(program, executors=()), leaf(3, 3)
    jitted(x).sum().backward()
    with torch.profiler.profile() as profile:
        jitted(x).sum().backward()
    line = program.__code__.co_firstlineno + 1
    assert f"thunder::cos, backward of test_behaviour.py:{line}" in {event.name for event in profile.events()}


def test_an_error_in_backward_names_the_forward_line():
    def program(x):
        return torch.special.zeta(x, 2.0)

    y = strict(program)(torch.full((3,), 2.0, requires_grad=True))
    with pytest.raises(NotImplementedError, match=r"return torch\.special\.zeta"):
        y.sum().backward()


def test_autograd_can_be_disabled():
    jitted = strict(torch.sin, disable_torch_autograd=True)
    assert not jitted(leaf(3)).requires_grad
    assert thunder.last_backward_traces(jitted) == []


def test_a_joint_transform_sees_both_directions():
    seen = []

    @transform(stage="joint")
    def look(trace):
        seen.extend(names(trace))
        return trace

    assert_like_eager(lambda x: (x.sin(), x.exp()), leaf(3), transforms=[look])
    assert {"sin", "cos"} <= set(seen)


def test_an_unused_result_of_a_symbolic_size_under_a_joint_transform():
    unchanged = transform(stage="joint")(lambda trace: trace)
    jitted = strict(lambda x: (x.sin(), x.exp()), transforms=[unchanged], cache="symbolic values")
    for x in (leaf(3), leaf(5)):
        torch.testing.assert_close(torch.autograd.grad(jitted(x)[0].sum(), x)[0], x.cos())
    assert thunder.cache_misses(jitted) == 1


def test_a_first_training_step_imports_neither_dynamo_nor_sympy():
    program = """
import sys, torch, thunder
model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.MaxPool1d(2), torch.nn.LayerNorm(4))
thunder.jit(lambda x: model(x).cumprod(0), fallback="error")(torch.randn(3, 2, 8)).sum().backward()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_batched_cotangents():
    def program(x):
        return x.softmax(-1) * x.tanh()

    x, jitted = leaf(2, 3, dtype=torch.float64), strict(program)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(jitted, x, vectorize=True), jacobian(program, x))
    assert torch.autograd.gradcheck(jitted, (x,), check_batched_grad=True)


def test_an_operator_that_writes_to_a_parameter_behind_autograd():
    table, rows = torch.nn.Embedding(5, 3, max_norm=0.5), torch.tensor([1, 2, 2])
    found = thunder.jit(table)(rows)
    found.sum().backward()
    torch.testing.assert_close(found.norm(dim=1), torch.full((3,), 0.5))
    assert table.weight.grad[:, 0].tolist() == [0, 1, 2, 0, 0]


def test_private_api_behaves_as_assumed():
    x = leaf(3)
    (slope,) = private.run_backward([x * 2], [torch.ones(3)], [x], create_graph=False)
    assert slope.tolist() == [2, 2, 2]
    y = torch.zeros(4)
    assert private.without_base(y[1:]).add_(1).data_ptr() == y[1:].data_ptr()
    assert private.versions([y, 3]) == [1]
    (copy,) = private.copy_all([-torch.zeros(2, 3).T])
    assert copy.stride() == (1, 3) and copy.signbit().all()
    asked, z = [], leaf(3)
    total = x * z
    nodes = [node for node, _ in total.grad_fn.next_functions]
    total.register_hook(lambda _: asked.append([private.runs_whole_graph(), *map(private.is_wanted, nodes)]))
    torch.autograd.grad(total.sum(), x, retain_graph=True)
    total.sum().backward()
    assert asked == [[False, True, False], [True, True, True]]
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()
    assert not private.has_saved_tensor_hooks()
    assert private.has_storage(y) and not private.has_storage(y.to_sparse())
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()
        with private.without_autocast():
            assert not private.any_autocast_enabled()
