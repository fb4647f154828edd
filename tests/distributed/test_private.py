"""What the package relies on in PyTorch's private API."""

import torch

from thunder_distributed import private


def test_the_tables_are_those_that_attributes_use():
    norm, value = torch.nn.BatchNorm1d(2), torch.ones(2)
    private.parameters_of(norm)["weight"] = private.buffers_of(norm)["running_mean"] = value
    assert norm.weight is value
    assert norm.running_mean is value
    assert private.children_of(torch.nn.Sequential(norm)) == {"0": norm}


def test_versions_and_leaves():
    tensor = torch.ones(2)
    assert private.version_of(tensor) < private.version_of(tensor.add_(1))
    assert private.all_leaves({"a": [tensor, 1]}) == [tensor, 1]


def test_what_a_backward_pass_says_of_itself():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    seen = []

    def look(grad):
        private.after_backward(lambda: seen.append("end"))
        seen.append((private.is_in_backward(), private.graph_is_retained(), private.will_accumulate(first)))

    loss = first * second
    loss.register_hook(look)
    torch.autograd.grad(loss, first, retain_graph=True)
    loss.backward(inputs=[second], retain_graph=True)
    loss.backward()
    assert seen == [(True, True, False), "end", (True, True, False), "end", (True, False, True), "end"]
    assert not private.is_in_backward()
