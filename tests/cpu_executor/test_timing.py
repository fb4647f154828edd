"""The kernels with clocks, which a profile runs in the place of the ordinary ones."""

import torch
from support import strict

import thunder


def timed_and_region(program, *args):
    jitted = strict(program)
    jitted(*args)
    (line,) = (line for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion)
    return line.sym.executor.timed(line.sym.fusion.region), line.sym.fusion.region


def test_each_part_has_its_primitives_and_its_work():
    def program(x, weight):
        product = x @ weight
        return product.sin() - product.sum()

    x, weight = torch.randn(4, 16), torch.randn(16, 32)
    timed, region = timed_and_region(program, x, weight)
    (result,), parts = timed(x, weight)
    parts = list(parts)
    torch.testing.assert_close(result, program(x, weight), rtol=1e-4, atol=1e-4)
    names = [{region.primitives[position].sym.name for position in part.primitives} for part in parts]
    assert "matmul" in names[0] and {"sin", "sub"} <= names[-1] and "matmul" not in names[-1]
    assert [part.flops for part in parts] == [2 * 4 * 16 * 32] + [0] * (len(parts) - 1)
    assert parts[0].bytes >= x.nbytes + weight.nbytes and all(0 <= part.seconds < 60 for part in parts)


def test_a_loop_moves_each_operand_once():
    x, bias = torch.randn(64, 32), torch.randn(32)
    timed, _ = timed_and_region(lambda x, bias: (x + bias).tanh() * x, x, bias)
    (part,) = timed(x, bias)[1]
    assert (part.bytes, part.temporary_bytes) == (2 * x.nbytes + bias.nbytes, 0)


def test_code_for_other_strides_has_no_parts():
    def program(x):
        return x.sin() * 2

    timed, _ = timed_and_region(program, torch.randn(8).expand(4, 8))
    assert len(list(timed(torch.randn(8).expand(4, 8))[1])) == 1
    x = torch.randn(4, 8)
    (result,), parts = timed(x)
    torch.testing.assert_close(result, program(x))
    assert list(parts) == []
