import pytest
from cudagraphs import recording

from thunder_cudagraphs import private


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with recording.on_the_cpu():
            yield "cpu"


@pytest.fixture
def copied(monkeypatch):
    """The addresses of the float tensors that are copied into or out of a graph."""
    addresses, copy_each = [], private.copy_each

    def noting(targets, sources):
        addresses.extend(source.data_ptr() for source in sources)
        copy_each(targets, sources)

    monkeypatch.setattr(private, "copy_each", noting)
    return addresses
