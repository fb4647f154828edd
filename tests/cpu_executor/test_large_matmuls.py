"""Matmuls and convolutions that pack their right operand, with the loops that share their tiles."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, check, fusions
from hypothesis import given, settings
from hypothesis import strategies as st

import thunder
from thunder_cpu import processor

pytestmark = pytest.mark.skipif(not processor.host().packs_well, reason="PyTorch takes large matmuls here")

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def nests_of(compiled):
    """The parts of the kernel that have a matmul."""
    return [part for part in fusions(compiled)[0].source.split("\n\n") if " * " in part and "= sum(" in part]


def matrix(rows, columns, layout, dtype=torch.float32):
    values = (torch.randn(2 * rows, 2 * columns) / columns**0.25 / rows**0.25).to(dtype)
    if layout == "gaps":
        return values[::2, ::2]
    return values[:rows, :columns].contiguous() if layout == "rows" else values[:rows, :columns].T.contiguous().T


LAYOUTS = st.sampled_from(["rows", "columns", "gaps"])


@pytest.mark.usefixtures("each_width", "guard_zones")
def test_any_shape_and_layout():
    @settings(max_examples=8, derandomize=True, deadline=None, database=None)
    @given(st.integers(17, 210), st.integers(40, 300), st.integers(200, 1300), LAYOUTS, LAYOUTS)
    def multiply(rows, columns, depth, left, right):
        arguments = matrix(rows, depth, left), matrix(depth, columns, right), torch.randn(columns)
        compiled = check(lambda a, b, bias: (a @ b + bias).relu(), *arguments, **CLOSE)
        assert "In turn" in nests_of(compiled)[0]

    multiply()


@pytest.mark.usefixtures("each_width", "guard_zones")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("layout", "depth"), [("rows", 1100), ("columns", 1100), ("columns", 77)])
def test_other_dtypes(dtype, layout, depth):
    if processor.host().has_matrix_units_for(dtype):
        pytest.skip("PyTorch takes these")
    a, b = matrix(43, depth, "rows", dtype), matrix(depth, 75, layout, dtype)
    compiled = thunder.jit(lambda a, b: (a @ b).relu(), executors=["cpu"], fallback="error")
    torch.testing.assert_close(compiled(a, b), (a.double() @ b.double()).to(dtype).relu())
    uses_pairs = dtype == torch.bfloat16 and depth % 2 == 0 and processor.host().multiplies_bfloat16_pairs
    assert ("dpbf16ps" in fusions(compiled)[0].llvm_ir) == uses_pairs


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("kilobytes", [32, 48])
def test_rows_are_prefetched_only_with_room_beside_the_panel(kilobytes, monkeypatch):
    host = dataclasses.replace(processor.host(), first_cache_bytes=kilobytes << 10)
    monkeypatch.setattr("thunder_cpu.lowering.host", lambda: host)
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())
    compiled = check(lambda a, b: (a @ b).relu(), matrix(100, 128, "rows"), matrix(128, 96, "rows"), **CLOSE)
    assert ("llvm.prefetch" in fusions(compiled)[0].llvm_ir) == (kilobytes == 48)


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize(("batch", "rows"), [(1, 900), (700, 40)])  # fewer tasks than lots, and more
def test_threads_that_take_over_tasks_run_each_once(batch, rows, threads):
    def program(total, a, b):
        total.add_(a @ b)

    compiled = thunder.jit(program, fallback="error", cache="symbolic values")
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        for length in (rows, rows + 3, rows - 7):
            a, b = torch.randint(-4, 5, (batch, length, 96)).float(), torch.randint(-4, 5, (batch, 96, 128)).float()
            total = torch.ones(batch, length, 128)
            compiled(total, a, b)
            assert torch.equal(total, 1 + a @ b)
    finally:
        torch.set_num_threads(before)
    assert "atomicrmw" in fusions(compiled)[0].llvm_ir


def test_a_write_to_the_weights_is_seen():
    layer, x = torch.nn.Linear(96, 80).requires_grad_(False), torch.randn(64, 96)
    compiled = check(layer, x, **CLOSE)
    layer.weight.data[3, 5] += 1
    layer.weight.numpy()[7] = 0
    assert_same_as_eager(compiled, layer, x, **CLOSE)


def test_the_number_of_threads_changes_no_bit():
    a, b = torch.randn(150, 1500), torch.randn(1500, 200)
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(thunder.jit(lambda a, b: (a @ b).relu(), fallback="error")(a, b))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.usefixtures("guard_zones")
def test_a_gate_shares_the_tiles_of_both_its_matmuls():
    weights = [matrix(200, 96, "rows") for _ in range(2)]
    compiled = check(lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), torch.randn(3, 37, 96), *weights, **CLOSE)
    assert len(nests_of(compiled)) == 1


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("length", [70, 333])
def test_attention_holds_a_block_of_scores(length):
    def attention(q, k, v):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

    compiled = check(attention, torch.randn(2, length, 6, 40), *torch.randn(2, 2, length, 2, 40), **CLOSE)
    assert len(nests_of(compiled)) == 1


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("first", [(3, 40), (50, 700), (700, 9)])
def test_symbolic_sizes_far_from_the_traced_ones(first):
    def program(x, keys, weight):
        return (F.linear(x, weight).tanh() @ keys.T).softmax(-1) @ keys

    compiled = thunder.jit(program, executors=["cpu"], cache="symbolic values", fallback="error")
    weight = torch.nn.Parameter(matrix(72, 130, "rows"), requires_grad=False)
    for rows, length in (first, (2, 2), (19, 1500), (401, 65), (7, 33)):
        arguments = torch.randn(rows, 130), torch.randn(length, 72) / 4, weight
        torch.testing.assert_close(compiled(*arguments), program(*arguments), **CLOSE)
    assert thunder.cache_misses(compiled) == 1


CONVOLUTIONS = {
    "1x1": ((2, 24, 9, 11), (40, 24, 1, 1), {}),
    "strided 1x1": ((2, 24, 9, 11), (40, 24, 1, 1), {"stride": 2}),
    "3x3": ((3, 37, 7, 7), (70, 37, 3, 3), {"padding": 1}),
    "deep": ((1, 400, 5, 6), (24, 400, 3, 3), {"padding": 1}),
    "stem": ((1, 3, 33, 31), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 32, 32), (48, 3, 16, 16), {"stride": 16}),
    "dilated": ((1, 20, 12, 13), (33, 20, 3, 2), {"dilation": (2, 3), "padding": (1, 0)}),
    "grouped": ((2, 64, 8, 8), (48, 16, 3, 3), {"groups": 4, "padding": 1}),
    "depthwise": ((2, 40, 9, 9), (40, 1, 7, 7), {"groups": 40, "padding": 3}),
    "1-d": ((2, 80, 50), (96, 80, 3), {"stride": 2, "padding": 1}),
    "3-d": ((1, 18, 4, 5, 6), (20, 18, 3, 3, 3), {"padding": 1}),
    "transposed": ((2, 20, 5, 6), (20, 24, 4, 4), {"transposed": True, "stride": 2, "padding": 1}),
    "transposed 1-d": ((2, 20, 9), (20, 24, 3), {"transposed": True, "stride": 2, "output_padding": 1}),
}


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, is_channels_last):
    shape, weight_shape, options = CONVOLUTIONS[name]
    options = dict(options)
    function = getattr(F, f"conv{'_transpose' * options.pop('transposed', False)}{len(shape) - 2}d")
    x, weight = torch.randn(shape), torch.randn(weight_shape) / 10
    if is_channels_last:
        x, weight = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, weight))
    bias = torch.randn(function(x, weight, **options).shape[1])
    for last in (torch.relu, lambda y: y.relu().flatten(2).mean(2)):  # whether an image leaves the region or not
        check(lambda x, weight, bias: last(function(x, weight, bias, **options)), x, weight, bias, **CLOSE)  # noqa: B023


@pytest.mark.usefixtures("each_width", "guard_zones")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_block_keeps_its_norms_and_activations_in_the_tiles(dtype):
    if dtype != torch.float32 and processor.host().has_matrix_units_for(dtype):
        pytest.skip("PyTorch takes these")
    layers = [torch.nn.Sequential(torch.nn.Conv2d(32, 32, k, padding=k // 2), torch.nn.BatchNorm2d(32)) for k in (1, 3)]
    first, second = (layer.eval().requires_grad_(False).to(dtype) for layer in layers)
    x = torch.randn(2, 32, 10, 10, dtype=dtype).contiguous(memory_format=torch.channels_last)
    tolerance = CLOSE if dtype == torch.float32 else {"rtol": 2e-2, "atol": 2e-2}
    compiled = check(lambda x: (second(first(x).relu()) + x).relu(), x, **tolerance)
    assert all("maximum" in nest for nest in nests_of(compiled))


def int8_by_channel(x, codes, scales):
    return F.linear(x, codes.to(x.dtype) * scales[:, :1])


def int4_in_groups(x, codes, scales):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1, 32)
    return F.linear(x.repeat(1, 2), ((nibbles.float() - 8) * scales[..., None]).flatten(1))


def int4_in_halves(x, codes, scales):
    nibbles = torch.cat([codes & 15, codes >> 4], 1).reshape(len(codes), -1, 32)
    return F.linear(x.repeat(1, 2), ((nibbles.float() - 8) * scales[..., None]).flatten(1))


def int8_with_columns_inside(x, codes, scales):
    return x[:, :150] @ (codes.float() * scales.flatten()[:256])


@pytest.mark.usefixtures("each_width", "guard_zones")
@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("program", [int8_by_channel, int4_in_groups, int4_in_halves, int8_with_columns_inside])
def test_weights_are_dequantized_as_they_are_needed(program, rows):
    codes = torch.randint(256, (150, 256), dtype=torch.uint8)
    compiled = thunder.jit(program, executors=["cpu"], fallback="error")
    codes = codes.view(torch.int8) if program is int8_by_channel else codes
    assert_same_as_eager(compiled, program, torch.randn(rows, 256), codes, torch.rand(150, 16) / 100, **CLOSE)
    is_reduction = rows == 1 and program is int8_by_channel
    assert ("= sum(v" if is_reduction else "As the matmul needs it") in fusions(compiled)[-1].source
