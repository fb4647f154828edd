"""`thunder.torch` takes whatever `torch` takes, in a jitted function and outside one."""

import pytest
import torch
from support import strict

import thunder

CALLS = {
    "a repeated label": lambda t, x: t.einsum("ii->i", x),
    "complex numbers": lambda t, x: t.sigmoid(x * 1j),
    "a name from NumPy": lambda t, x: t.sum(x, axis=0),
    "out": lambda t, x: t.add(x, 1, out=torch.empty(3, 3)),
    "a size that depends on data": lambda t, x: t.nonzero(x > 0),
    "an opaque view": lambda t, x: t.view_as_real(x * 1j),
    "several results": lambda t, x: t.unique(x.round(), return_counts=True),
    "a number": lambda t, x: t.allclose(x, x),
    "a constant and a dtype": lambda t, x: (x * t.pi).to(t.float64),
    "what is no operator": lambda t, x: t.is_tensor(x) and isinstance(x, t.Tensor) and t.nn.functional.relu(x),
    "a maximum with indices": lambda t, x: t.max(x, 1).indices,
    "a maximum with names from NumPy": lambda t, x: t.max(x, axis=1, keepdims=True).values,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_gives_what_torch_gives(call):
    jitted = strict(call)
    for x in torch.randn(2, 3, 3):
        torch.testing.assert_close([jitted(thunder.torch, x), call(thunder.torch, x)], [call(torch, x)] * 2)


def test_a_method_takes_all_its_forms():
    def program(x):
        return thunder.torch.view(x, torch.int32), thunder.torch.view(x, -1), thunder.torch.type_as(x, x.double())

    x = torch.randn(2, 3)
    torch.testing.assert_close([strict(program)(x), program(x)], [(x.view(torch.int32), x.view(-1), x.double())] * 2)


def test_it_follows_autocast_and_raises_eagers_errors():
    x = torch.randn(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert strict(lambda x: thunder.torch.matmul(x, x))(x).dtype is torch.bfloat16
    with pytest.raises(IndexError, match="Dimension out of range"):
        thunder.jit(lambda x: thunder.torch.sum(x, 5))(x)
