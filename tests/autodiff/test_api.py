import pytest
import torch
from support import assert_like_eager, leaf, names, strict

import thunder
from thunder.core import transforms
from thunder.core.transforms import get_grad, put_grad, value_and_grad, vjp
from thunder.core.vjp_utils import make_aug_forward_and_backward


def test_an_executors_rule_holds_only_where_it_is_used():
    executor = thunder.extend.OperatorExecutor("mine", version="0.1")
    my_sin = executor.register_operator("my_sin", meta=lambda a: thunder.TensorProxy(like=a), fn=torch.sin)

    def doubled_grad(a):
        out = my_sin(a)
        put_grad(a, get_grad(out) * thunder.torch.cos(a) * 2)
        return out

    executor.register_implementation(
        thunder.prims.sin, my_sin, checker=lambda a: a.ndim == 2, grad_transform=doubled_grad
    )
    for shape, executors, factor in (((2, 2), [executor], 2), ((2,), [executor], 1), ((2, 2), None, 1)):
        x, jitted = leaf(*shape), strict(lambda x: x.sin(), executors=executors)
        jitted(x).sum().backward()
        torch.testing.assert_close(x.grad, factor * x.detach().cos())
        assert ("my_sin" in names(thunder.last_traces(jitted)[-1])) == (factor == 2)


def test_an_operator_can_replace_a_function():
    def squared(x):
        return x * x

    executor = thunder.extend.OperatorExecutor("replacer")
    executor.register_operator("fast_square", like=thunder.torch.square, fn=torch.square, replaces=squared)
    jitted = assert_like_eager(lambda x: squared(x) + 1, torch.randn(3), executors=[executor])
    assert "fast_square" in names(thunder.last_traces(jitted)[-1])
    assert_like_eager(lambda x: squared(x) + 1, leaf(3), executors=[executor])


def test_an_execution_transform_records_other_lines():
    executor = thunder.extend.OperatorExecutor("rewriter")
    executor.register_implementation("torch.square", execution_transform=lambda x: thunder.torch.pow(x, 2.0))
    jitted = assert_like_eager(torch.square, torch.randn(3), executors=[executor])
    assert names(thunder.last_traces(jitted)[-1]) == ["pow"]


def make_add(name):
    return thunder.prims.make_prim(name, name, meta=lambda a, b: thunder.TensorProxy(like=a), python_impl=torch.add)


def test_a_rule_in_two_halves():
    myadd = make_add("myadd")
    transforms.register_augmented_forward("myadd")(lambda a, b: (myadd(a, b), (b,)))
    transforms.register_backward("myadd")(lambda b, grad: (grad * b, grad))
    a, b = torch.ones(2), torch.full((2,), 3.0)
    _, grads = strict(vjp(myadd))((a, b), (a,))
    assert [grad.tolist() for grad in grads] == [[3, 3], [1, 1]]
    transforms.register_backward("myadd")(lambda b, grad: grad)
    with pytest.raises(RuntimeError, match=r"Backward for myadd returned 1 value\(s\), but expected 2"):
        strict(myadd)(leaf(2), leaf(2))


def test_vjp_applies_registered_rules_outside_jit_too():
    scaled = make_add("scaled")
    transforms.register_augmented_forward("scaled")(lambda a, b: (scaled(a, b), ()))
    transforms.register_backward("scaled")(lambda grad: (grad * 5, grad))
    _, grads = vjp(scaled)((torch.ones(1), torch.ones(1)), (torch.ones(1),))
    assert [grad.item() for grad in grads] == [5, 1]


def test_a_rule_with_another_number_of_outputs_is_refused():
    pair = make_add("pair")
    transforms.register_grad(pair, lambda a, b: (pair(a, b), a))
    with pytest.raises(RuntimeError, match=r"returned 2 output\(s\), but expected 1"):
        strict(pair)(leaf(2), leaf(2))


@pytest.mark.parametrize("wrap", [lambda f: f, strict], ids=["outside", "inside"])
def test_vjp_and_value_and_grad(wrap):
    def program(a, b):
        return a * b, a.sin()

    a, b = torch.randn(3), torch.randn(3)
    outputs, grads = wrap(lambda a, b: vjp(program)((a, b), (a, None)))(a, b)
    torch.testing.assert_close((outputs, grads), (program(a, b), (a * b, a * a)))
    _, grads = wrap(lambda a, b: value_and_grad(program)(a, b))(a, b)
    torch.testing.assert_close(grads, (b + a.cos(), a))
    with pytest.raises(RuntimeError, match="1 cotangent"):
        wrap(lambda a, b: vjp(program)((a, b), (a,)))(a, b)


def test_grad_and_its_helpers():
    model, x = torch.nn.Linear(3, 2), leaf(4, 3)
    jitted = strict(model)
    grads = thunder.grad(jitted)(x)
    torch.testing.assert_close(grads, list(torch.autograd.grad(model(x).sum(), (x, *model.parameters()))))
    transforms.populate_grads(grads, jitted, args=(x,))
    assert x.grad is grads[0] and transforms.extract_grads(jitted)[1] is grads[2]
    transforms.clear_grads(jitted)
    assert transforms.extract_grads(jitted) == ()


def test_autocast_as_a_transform():
    assert strict(transforms.autocast(torch.matmul, torch.bfloat16))(leaf(2, 2), leaf(2, 2)).dtype is torch.bfloat16


def test_the_two_halves_of_one_line():
    a, b = torch.randn(3), torch.randn(3)
    (line,) = thunder.trace()(torch.mul, a, b).body
    forward, backward = make_aug_forward_and_backward(line)
    result, saved = forward(a, b)
    torch.testing.assert_close((result, backward(*saved, torch.ones(3))), (a * b, (b, a)))
