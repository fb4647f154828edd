"""The sweep over the architectures of `transformers`."""

import pytest

pytest.importorskip("transformers")

from conformance.architectures import ARCHITECTURES, compare_with_eager


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_forward_and_backward_match_with_no_fallback(name):
    assert compare_with_eager(name) == []
