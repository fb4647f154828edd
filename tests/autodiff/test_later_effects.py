"""What happens between a call and the end of its backward pass happens as in eager."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from conformance.judging import assert_like_eager, compiles_like_eager, falls_back_like_eager, raised
from support import leaf, strict
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder
from thunder_core import transform

# Writes through `.data`


@compiles_like_eager
def test_weights_clipped_between_forward_and_backward(compile):
    weights = nn.Parameter(torch.randn(200, 200)), leaf(200), leaf(200, 200)
    loss = compile(lambda a, b, c: ((a.T.exp() + a * a) * (b.tanh() + b * b) + (c + 1).sin()).mean())(*weights)
    for weight in weights:
        weight.data.clamp_(-0.1, 0.1)
    return [gradient * 1e3 for gradient in torch.autograd.grad(loss, weights)]


@compiles_like_eager
def test_a_write_through_data_reaches_what_was_saved(compile):
    def program(w):
        hidden = w.sin()
        result = w.exp() + w * w + hidden * hidden
        w.data.clamp_(-0.1, 0.1)
        hidden.data[0] = 5
        return result.sum()

    w = leaf(5)
    return torch.autograd.grad(compile(program)(w), w), w


@compiles_like_eager
def test_a_write_through_data_is_not_counted(compile):
    w = leaf(4)
    loss = (w * w).sum()
    compile(lambda w: (w.data.mul_(2).add_(1), None)[1])(w)
    compile(lambda w: w.data[0].zero_().sum())(w)
    return torch.autograd.grad(loss, w), w._version


def test_an_update_through_data_after_backward_still_fuses():
    def step(w):
        (w.sin() * w).sum().backward()
        w.data -= 0.1 * w.grad

    jitted = strict(step)
    jitted(leaf(100))
    assert not thunder.last_traces(jitted)[-1].is_imperative


# Hooks and custom functions


@compiles_like_eager
def test_hooks_see_and_share_the_cells_of_the_call(compile):
    def program(x):
        scale, y = 1.0, x * 2

        def set_scale(value):
            nonlocal scale
            scale = value

        y.register_hook(lambda gradient: gradient * scale)
        scale = 3.0
        return y.sum(), set_scale

    jitted, x = compile(program), leaf(2)
    (first, _), (second, set_scale) = jitted(x), jitted(x)
    set_scale(5.0)
    return torch.autograd.grad(first, x), torch.autograd.grad(second, x)


@compiles_like_eager
def test_a_hook_on_a_result_runs_for_the_gradient_of_that_result(compile):
    def program(x):
        features = x.sin()
        features.register_hook(lambda gradient: gradient * 10)
        return features, features.square().sum()

    features, loss = compile(program)(leaf(3))
    return torch.autograd.grad(loss, features)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.read(), None


def changed_inside(x, outside):
    box = [1.0]
    y = Scaled.apply(x, lambda: box[0])
    box[0] = 3.0
    return y, list


def written_inside(x, outside):
    scale = torch.ones(())
    y = Scaled.apply(x, lambda: scale)
    scale.add_(2)
    return y, list


def changed_by_the_caller(x, outside):
    box = {"scale": 1.0}
    return Scaled.apply(x, lambda: box["scale"]), lambda: box.update(scale=3.0)


LATE_CHANGES = [
    changed_inside,
    written_inside,
    changed_by_the_caller,
    lambda x, outside: (Scaled.apply(x, lambda: outside["tensor"]), lambda: outside.update(tensor=torch.zeros(()))),
    lambda x, outside: (Scaled.apply(x, lambda: len(outside)), lambda: outside.update(more=1)),
    lambda x, outside: (Scaled.apply(x, lambda: 2 if outside["mode"] else 3), lambda: outside.update(mode="on")),
    lambda x, outside: (Scaled.apply(x, lambda: 2 if torch.is_grad_enabled() else 3), list),
]


@pytest.mark.parametrize("program", LATE_CHANGES)
def test_a_custom_backward_sees_the_state_of_its_own_time(program):
    def case(compile):
        x = leaf(2)
        y, change = compile(program)(x, {"tensor": torch.ones(()), "mode": None})
        change()
        return torch.autograd.grad(y.sum(), x)

    falls_back_like_eager(case)()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        with torch.autocast("cpu", enabled=False):
            y = (x @ w).exp()
        ctx.save_for_backward(w, y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        w, y = ctx.saved_tensors
        return (gradient * y) @ w.T, None


@compiles_like_eager
def test_a_custom_backward_is_outside_of_autocast(compile):
    x, w = leaf(8, 8), torch.randn(8, 8) / 4
    with torch.autocast("cpu"):
        y = compile(lambda x, w: Product.apply(x, w))(x, w)
    return torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_second_derivative_goes_through_a_saved_output(is_inside):
    def case(compile):
        x, w = leaf(4, 4), torch.randn(4, 4) / 4
        inner, outer = (lambda f: f, compile) if is_inside else (compile, lambda f: f)
        forward = inner(lambda x: (Product.apply(x, w) * x).sum())
        penalty = outer(lambda x: torch.autograd.grad(forward(x), x, create_graph=True)[0].square().sum())
        return torch.autograd.grad(penalty(x), x)

    assert_like_eager(case)


# Parts of the graph


@compiles_like_eager
def test_gradients_for_one_part_after_the_other(compile):
    def program(a, b):
        hidden = b.cos()
        hidden.register_hook(log.append)
        return a.sin().sum() + hidden.exp().sum()

    a, b, log = leaf(3), leaf(3), []
    loss = compile(program)(a, b)
    first, logged = torch.autograd.grad(loss, a), len(log)
    again = raised(RuntimeError, torch.autograd.grad, loss, a)
    return first, logged, again, torch.autograd.grad(loss, b), len(log), raised(RuntimeError, loss.backward)


@compiles_like_eager
def test_results_that_share_only_what_saves_nothing(compile):
    x = leaf(3)
    p, q = compile(lambda x: ((h := x + 1).sin().sum(), h.cos().sum()))(x)
    p.backward()
    q.backward()
    return x.grad, raised(RuntimeError, q.backward)


@compiles_like_eager
def test_a_gradient_for_the_input_alone_frees_the_graph(compile):
    layer, x = nn.Linear(3, 3), leaf(3)
    mask = torch.ones(3)
    loss, alive = compile(lambda x, mask: (layer(x) * mask).sum())(x, mask), weakref.ref(mask.untyped_storage())
    del mask
    return torch.autograd.grad(loss, x), alive() is None


@compiles_like_eager
def test_sparse_gradients_stay_sparse_unless_they_meet_a_dense_one(compile):
    table, ids = nn.Embedding(9, 3, sparse=True), torch.tensor([1, 2])
    programs = lambda: (table(ids) * table(ids + 1)).sum(), lambda: (table(ids) @ table.weight.T).sin().sum()
    gradients = [torch.autograd.grad(compile(program)(), table.weight)[0] for program in programs]
    return [(gradient.is_sparse, gradient.to_dense()) for gradient in gradients]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_forward_watched", [False, True])
def test_anomaly_mode_sees_a_nan_that_is_masked_later(is_forward_watched):
    jitted, x = thunder.jit(lambda x: (x.relu().sqrt() * 0).sum()), -torch.ones(3)
    jitted(x.requires_grad_()).backward()
    with torch.autograd.set_detect_anomaly(is_forward_watched):
        loss = jitted(x)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan"):
        loss.backward()


@pytest.mark.parametrize("changes", [False, True])
def test_a_joint_transform_keeps_a_missing_cotangent_missing(changes):
    @transform(stage="joint")
    def opened(trace):
        return trace.with_body(leaf for line in trace.body for leaf in line.leaves()) if changes else trace

    x = torch.zeros(2, requires_grad=True)
    doubled, root = strict(lambda x: ((x * 2).sin(), x.sqrt()), transforms=[opened])(x)
    assert torch.autograd.grad(doubled.sum(), x)[0].tolist() == [2, 2]
    assert torch.autograd.grad(root.sum(), x)[0].isinf().all()


# Arguments that are written to


@compiles_like_eager
def test_gradients_pass_through_an_argument_that_is_written_in_place(compile):
    def program(y):
        before = y * 3
        return (F.relu(y, inplace=True).square() + before).sum()

    x, log = leaf(6), []
    y = x * 2
    y.register_hook(log.append)
    y.retain_grad()
    loss = compile(program)(y)
    y.register_hook(lambda gradient: gradient * 10)
    loss.backward()
    return x.grad, y.grad, log


@compiles_like_eager
def test_a_second_derivative_starts_from_the_old_values(compile):
    def program(y, shift):
        result = (y.mul_(2) + shift).sin().sum()
        shift.add_(1)
        return result

    x = leaf(3)
    (slope,) = torch.autograd.grad(compile(program)(x * 1, torch.ones(3)), x, create_graph=True)
    return slope, torch.autograd.grad(slope.sum(), x)


# Checkpoints


@falls_back_like_eager
def test_a_checkpoint_writes_twice(compile):
    block = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    compile(lambda x: checkpoint(block, x, use_reentrant=False).sum())(torch.randn(8, 4)).backward()
    return block[0].running_mean, block[0].num_batches_tracked


@compiles_like_eager
def test_a_checkpoint_around_calls_that_take_several_entries(compile):
    def program(x):
        y = x.cumprod(0).sin().logcumsumexp(0)
        return y.sin() if x.sum() > 0 else y.cumprod(0)

    jitted = compile(program)
    xs = [torch.full((size,), value, requires_grad=True) for size in (3, 4, 5) for value in (1.0, -1.0)]
    return torch.autograd.grad(sum(checkpoint(jitted, x, use_reentrant=False).sum() for x in xs), xs)


@compiles_like_eager
def test_a_checkpoint_around_calls_frees_what_passes_between_them(compile):
    def run(x):
        for _ in range(3):
            x = block(x)
            storages.append(weakref.ref(x.untyped_storage()))
        return x.sum()

    block, x, storages = compile(lambda x: x.cumprod(0).tanh()), leaf(4), []
    loss = checkpoint(run, x, use_reentrant=False)
    gc.collect()
    alive = [storage() is not None for storage in storages]
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return (
        alive,
        slope,
        torch.autograd.grad(slope.sum(), x),
        torch.autograd.grad(checkpoint(run, x, use_reentrant=False), x),
    )


@pytest.mark.parametrize("holder", ["the node", "a graph"])
def test_a_hook_on_the_node_that_fills_grad_is_seen_whatever_holds_it(holder):
    w = torch.ones(3, requires_grad=True)
    w.grad = torch.zeros(3)
    jitted, graph = thunder.jit(lambda: (w * w).sum().backward()), w * 1
    jitted()
    node = graph.grad_fn.next_functions[0][0]
    node.register_prehook(lambda gradients: (gradients[0] * 10,))
    kept = node if holder == "the node" else graph
    del node, graph
    jitted()
    del kept
    jitted()
    assert w.grad.tolist() == [2 + 20 + 2] * 3
    assert thunder.compile_stats(jitted).last_entry.computation is not None


@compiles_like_eager
def test_a_hook_on_a_view_that_is_returned(compile):
    def program(x):
        hidden = x * 2
        for view in (views := (hidden[0], x.view(-1))):
            view.register_hook(lambda gradient: gradient * 10)
        return hidden, *views

    x = leaf(2, 2)
    return torch.autograd.grad(sum(result.sum() for result in compile(program)(x)), x)


@compiles_like_eager
def test_backward_rejects_what_the_call_itself_has_overwritten(compile):
    def program(x):
        hidden = x.exp()
        return hidden.add_(1).sum(), x.sin().add_(1).sum()

    x = leaf(3)
    spoilt, sound = compile(program)(x)
    return raised(RuntimeError, spoilt.backward), torch.autograd.grad(sound, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


def second_derivatives_through_a_cube(slope_of):
    x = leaf(3)
    (of_the_rest,) = torch.autograd.grad(slope_of(lambda x: (Cube.apply(x) + x.sin()).sum(), x).sum(), x)
    return of_the_rest, raised(RuntimeError, slope_of(lambda x: Cube.apply(x).sin().sum(), x).sum().backward)


def slope(function, x):
    return torch.autograd.grad(function(x), x, create_graph=True)[0]


@compiles_like_eager
def test_a_once_differentiable_function_has_no_second_derivative(compile):
    return second_derivatives_through_a_cube(lambda function, x: slope(compile(function), x))


@falls_back_like_eager
def test_a_once_differentiable_function_has_none_inside_the_call_either(compile):
    return second_derivatives_through_a_cube(compile(slope))


def reentrant(x, w):
    return checkpoint(torch.sin, x, use_reentrant=True).sum() + w.cos().sum()


@compiles_like_eager
def test_only_a_whole_backward_pass_goes_through_a_reentrant_checkpoint(compile):
    x, w, jitted = leaf(3), leaf(3), compile(reentrant)
    jitted(x, w).backward()
    compile(lambda: reentrant(x, w).backward())()
    return x.grad, torch.autograd.grad(jitted(x, w), w), raised(RuntimeError, torch.autograd.grad, jitted(x, w), x)


@falls_back_like_eager
def test_a_gradient_inside_the_call_cannot_go_through_a_reentrant_checkpoint(compile):
    return raised(RuntimeError, compile(lambda x, w: torch.autograd.grad(reentrant(x, w), x)), leaf(3), leaf(3))
