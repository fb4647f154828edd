"""An axis, or a count of axes, that changes between calls is a symbolic number."""

import torch
from support import strict

import thunder


def test_tensordot_decomposes_for_a_count_that_changes():
    jitted, a = strict(torch.tensordot), torch.randn(2, 2, 2)
    for dims in (1, 2, 3):
        torch.testing.assert_close(jitted(a, a, dims), torch.tensordot(a, a, dims))
        assert any(line.subsymbols for line in thunder.last_traces(jitted)[0].body)


def test_empty_vectors_join_along_any_axis():
    jitted, empty = strict(lambda a, dim: torch.cat([a, a], dim)), torch.ones(0)
    for dim in (0, 1, 2):
        assert jitted(empty, dim).shape == torch.cat([empty, empty], dim).shape
