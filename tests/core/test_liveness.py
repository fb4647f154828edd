"""Fusion keeps within the peak of memory that the program's own order has."""

import pytest
import torch
import torch.nn.functional as F

import thunder
from thunder_core import proxies_in, tensors_among
from thunder_core.fusion.liveness import Liveness, Step

ROWS, CLASSES = 256, 4096
CHUNK_BYTES = 4 * ROWS * CLASSES


def peak_of(trace):
    steps = [Step(line.flat_proxy_args, line.flat_proxy_outs) for line in trace.body]
    owned = proxies_in([arg for arg in trace.args if isinstance(arg, list)])
    return Liveness(steps, owned, {tensor.storage for tensor in tensors_among(proxies_in(trace.output))}).peak


def loss_in_chunks(hidden, weight, labels):
    chunks = zip(hidden.split(ROWS), labels.split(ROWS))
    return sum(F.cross_entropy(rows @ weight.T, targets, reduction="sum") for rows, targets in chunks)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_loss_in_chunks_has_one_chunk_at_a_time_besides_what_it_saves(is_training, monkeypatch):
    monkeypatch.setattr("thunder_cpu.processor.Processor.packs_well", False)  # so that PyTorch runs the matmuls
    hidden, weight = torch.randn(8 * ROWS, 8, requires_grad=is_training), torch.randn(CLASSES, 8)
    labels, jitted = torch.randint(CLASSES, (8 * ROWS,)), thunder.jit(loss_in_chunks, fallback="error")
    got, want = jitted(hidden, weight, labels), loss_in_chunks(hidden, weight, labels)
    torch.testing.assert_close(got, want)
    if is_training:
        torch.testing.assert_close(*(torch.autograd.grad(loss, hidden) for loss in (got, want)))
    trace = (thunder.last_backward_traces if is_training else thunder.last_traces)(jitted)[-1]
    assert peak_of(trace) // CHUNK_BYTES == (8 + 2 if is_training else 1)  # as in eager


def test_small_chunks_still_share_one_fusion():
    jitted = thunder.jit(loss_in_chunks, fallback="error")
    jitted(torch.randn(8 * ROWS, 32), torch.randn(64, 32), torch.randint(64, (8 * ROWS,)))
    assert sum(line.sym.is_fusion for line in thunder.last_traces(jitted)[-1].body) == 1


def test_no_kernel_holds_every_chunk():
    arguments = torch.randn(12 * ROWS, 8), torch.randn(CLASSES, 8), torch.randint(CLASSES, (12 * ROWS,))
    jitted = thunder.jit(loss_in_chunks, fallback="error")
    torch.testing.assert_close(jitted(*arguments), loss_in_chunks(*arguments))
    specs = [line.sym.fusion.spec for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion]
    assert max(spec.launch.get("temporary_bytes", 0) for spec in specs) < 6 * CHUNK_BYTES
