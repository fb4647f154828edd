"""The lanes beyond the end of a row must agree with each other, or they compute an index that no element has."""

import torch
from support import assert_like_eager


def test_an_index_from_a_position_and_a_load():
    def unpad(starts, padded):
        return padded.sin()[torch.arange(starts.shape[0]) - starts]

    starts = torch.tensor([0, 0, 0, 3, 3, 3, 6, 6, 6, 6, 10])
    assert_like_eager(unpad, starts, torch.randn(4, 8), cache="symbolic values")
