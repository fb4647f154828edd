"""ATen's operators reach the decompositions of the public functions."""

import pytest
import torch
from support import assert_like_eager, leaf

import thunder

aten = torch.ops.aten
CALLS = {
    "overload": lambda x: aten.add.Tensor(x, x, alpha=2),
    "packet": lambda x: aten.where(x > 0, x, 0.5),
    "method": lambda x: aten.expand.default(aten._unsafe_view(x, [1, 12]), [2, 12]),
    "in place": lambda x: aten.mul_.Scalar(aten.alias(x.sin()), 3),
    "copy": lambda x: aten._to_copy(x, dtype=torch.float64, layout=torch.strided),
    "slice": lambda x: aten.slice.Tensor(x, -1, 1, 2**63 - 1, 2),
    "index": lambda x: aten.index.Tensor(x, [None, torch.arange(2)]),
    "embedding": lambda x: aten.embedding(x, torch.arange(3), 1),
    "split": lambda x: aten.split.Tensor(x, 3, 1) + aten.split_with_sizes(x, [1, 2]),
    "layer norm": lambda x: aten.native_layer_norm(x, [4], x[0], None, 1e-5)[0],
    "softmax": lambda x: aten._softmax(aten._log_softmax(aten.silu(x), 0, False), 1, False),
    "backward": lambda x: aten.gelu_backward(x, aten._softmax_backward_data(x, x, 1, x.dtype), approximate="tanh"),
    "views backward": lambda x: (aten.slice_backward(x, [3, 9], 1, 1, 9, 2), aten.select_backward(x, [2, 3, 4], 0, 1)),
    "strided": lambda x: aten.new_empty_strided(x, [3, 4], [1, 3]).copy_(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_decomposed(name):
    jitted = assert_like_eager(CALLS[name], leaf(3, 4))
    assert not any(operation.is_opaque for operation in thunder.explain(jitted).forward)
