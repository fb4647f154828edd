"""The sweep over the architectures of `transformers`, and the models of other libraries."""

import pytest

pytest.importorskip("transformers")

from conformance import libraries
from conformance.architectures import ARCHITECTURES, compare_with_eager


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_forward_and_backward_match_with_no_fallback(name):
    assert compare_with_eager(name) == []


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", libraries.BUILDERS)
def test_models_of_other_libraries_match_with_no_fallback(name):
    library = name.partition(".")[0]
    pytest.importorskip("transformers" if library == "speech" else library)
    assert libraries.compare_with_eager(name) == []
