"""A token's step of a language model: products with few rows, attention for a few queries, and writes to the cache."""

import pytest
import torch
import torch.nn.functional as F
from gpu.fusers import TRITON, fuser_fixture
from gpu.relabelling import compile_for_cuda
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16 = torch.bfloat16
fuser = fuser_fixture(TRITON)


def compiled_for_cuda(program, *args, **options):
    return compile_for_cuda(program, *args, executors=["cudnn", "sdpa", "triton"], **options)


def launches(compiled):
    return sum(len(fusion.spec.kernels) for fusion in compiled.fusions("triton"))


def moved_bytes(compiled):
    parts = (
        part for fusion in compiled.fusions("triton") for launch in fusion.spec.launch["traffic"] for part in launch
    )
    return sum(part["read"] + part["written"] for part in parts)


class Layer(nn.Module):
    def __init__(self, width, heads, key_heads, length):
        super().__init__()
        self.size = width // heads
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, key_heads * self.size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.keys, self.values = (nn.Buffer(randn(1, key_heads, length, self.size)) for _ in range(2))

    def forward(self, x, position, angles, mask):
        def turned(heads):
            first, second = heads.chunk(2, -1)
            return heads * angles[0] + torch.cat([-second, first], -1) * angles[1]

        normed = self.first_norm(x)
        q, k, v = (f(normed).view(1, 1, -1, self.size).transpose(1, 2) for f in (self.q, self.k, self.v))
        q = turned(q)
        self.keys.index_copy_(2, position, turned(k))
        self.values.index_copy_(2, position, v)
        attended = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Sequential):
    def forward(self, x, *rest):
        for layer in self:
            x = layer(x, *rest)
        return x


def decoder(layers, width, heads, key_heads, length, dtype):
    model = Decoder(*(Layer(width, heads, key_heads, length) for _ in range(layers))).to(dtype).requires_grad_(False)
    position = torch.tensor([length // 2])
    angles = randn(2, width // heads, dtype=dtype)
    return model, (randn(1, 1, width, dtype=dtype), position, angles, (torch.arange(length) <= position)[None])


@pytest.mark.parametrize(("length", "most"), [(100, 6), (2048, 7)])
def test_a_layer_takes_seven_launches_and_reads_its_weights_and_its_cache_once(length, most):
    (two, args), (three, _) = (decoder(layers, 1024, 16, 4, length, BF16) for layers in (2, 3))
    fewer, more = (compiled_for_cuda(model, *args) for model in (two, three))
    assert not [line for line in more.lines if line.sym.executor.name not in ("triton", "torch")]
    assert {line.sym.name for line in more.run_by("torch") if not line.is_view} <= {"overlaps"}
    assert launches(more) - launches(fewer) == most
    assert moved_bytes(more) - moved_bytes(fewer) <= 1.05 * sum(t.nbytes for t in three[0].state_dict().values())


@pytest.mark.parametrize("length", [20, 700])
def test_a_step_gives_eagers_result_and_cache(fuser, length):
    model, args = decoder(2, 64, 4, 2, length, torch.float32)

    def step(model, *args):
        return model(*args), *(cache * 1 for cache in model.buffers())

    fuser.check(step, model, *args, tolerance=1e-4, unfused=["index_copy_", "mul"])


@pytest.mark.parametrize("rows", [(), (1,), (1, 1), (3,), (2, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_product_with_few_rows_fuses_with_its_neighbours(fuser, rows, dtype):
    def program(x, weight, bias, transposed):
        hidden = F.gelu(F.linear(F.layer_norm(x, (300,)), weight, bias))
        return x + hidden @ transposed

    shapes = (*rows, 300), (37, 300), (37,), (37, 300)
    x, *weights = (randn(shape, dtype=dtype) for shape in shapes)
    fuser.check(program, x, *(weight / 16 for weight in weights), tolerance=1e-4 if dtype is torch.float32 else 4e-2)


def test_a_product_with_few_rows_has_eagers_gradients(fuser):
    args = (randn(shape, requires_grad=True) for shape in ((2, 40), (24, 40), (40,)))
    fuser.check(lambda x, w, g: F.linear(F.rms_norm(x, (40,), g), w).tanh(), *args, tolerance=1e-4, unfused=None)


@pytest.mark.parametrize(
    "prologue",
    [
        lambda x: x.softmax(-1),
        lambda x: x / x.norm(),
        lambda x: x * x.amax() + x.flip(-1).sum(),
        lambda x: F.group_norm(x, 4),
        lambda x: (x - x.mean()).flip(-1)[:, None].expand(1, 1, 64)[0],
        lambda x: x[:, :1].expand(1, 64) * x.std(),
        lambda x: torch.cat([x[:, :32] / x.sum(), x[:, 32:]], 1),
        lambda x: torch.ones_like(x),
    ],
)
def test_any_row_can_be_the_left_operand(fuser, prologue):
    def program(x, first, second):
        row = prologue(x)
        return F.linear(row, first) + 1, F.linear(row, second), row * 2

    fuser.check(program, randn(1, 64), randn(9, 64), randn(12, 64), tolerance=1e-3)


def eight_bits(x, weight, scale):
    return F.linear(x, weight.to(x.dtype) * scale)


def four_bits(x, packed, scale):
    weight = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 32).to(x.dtype) - 8
    return F.linear(x, (weight * scale[..., None]).flatten(1))


def quantized(program, rows, columns, dtype):
    if program is eight_bits:
        return torch.randint(-127, 127, (rows, columns), dtype=torch.int8), randn(rows, 1, dtype=dtype) / 500
    return torch.randint(255, (rows, columns // 2), dtype=torch.uint8), randn(rows, columns // 32, dtype=dtype) / 50


@pytest.mark.parametrize("program", [eight_bits, four_bits])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_quantized_weight_gives_eagers_result(fuser, program, rows):
    fuser.check(program, randn(rows, 256), *quantized(program, 24, 256, torch.float32), tolerance=1e-4)


@pytest.mark.parametrize("program", [eight_bits, four_bits])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_quantized_weight_is_read_once_and_narrow(program, rows):
    stored = quantized(program, 2048, 2048, BF16)
    compiled = compiled_for_cuda(program, randn(rows, 2048, dtype=BF16), *stored)
    assert launches(compiled) == 1
    assert moved_bytes(compiled) <= 1.05 * sum(tensor.nbytes for tensor in stored)


def test_a_product_with_many_rows_or_a_varying_number_is_left_to_the_library():
    def program(x, w):
        return F.linear(x.sin(), w).cos()

    assert "linear" in compiled_for_cuda(program, randn(5, 64), randn(8, 64)).names("torch")
    assert "linear" in compiled_for_cuda(program, randn(2, 64), randn(8, 64), cache="symbolic values").names("torch")


def attention(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True) * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize(("queries", "keys", "features"), [(1, 1, 8), (1, 70, 24), (3, 1100, 16)])
@pytest.mark.parametrize("masking", [None, "boolean", "additive"])
def test_attention_for_a_few_queries(fuser, dtype, queries, keys, features, masking):
    q = randn(2, queries, 2, features, dtype=dtype).transpose(1, 2)
    k, v = (randn(2, 1, keys, features, dtype=dtype) for _ in range(2))
    masks = {"boolean": [randn(2, 1, queries, keys) > 0], "additive": [randn(1, keys, dtype=dtype)], None: []}
    fuser.check(attention, q, k, v, *masks[masking], tolerance=1e-5 if dtype is torch.float32 else 2e-2)


@pytest.mark.parametrize("keys", [30, 1100])
def test_a_query_that_attends_to_nothing_gives_zeros_and_a_nan_spreads(fuser, keys):
    q, k, v = randn(1, 3, 1, 16), randn(1, 3, keys, 16), randn(1, 3, keys, 16)
    mask = torch.ones(1, 3, 1, keys, dtype=torch.bool)
    mask[0, 0] = False
    mask[0, 2, 0, :-1] = False
    k[0, 1, 7, 3] = torch.nan
    fuser.check(attention, q, k, v, mask, tolerance=1e-5)


def test_attention_follows_a_growing_cache(fuser):
    def program(q, k, v, new):
        return attention(q, torch.cat([k, new], 2), torch.cat([v, new], 2))

    jitted = fuser.jit(program)
    for keys in (599, 600, 3, 1300):
        args = randn(1, 2, 1, 16), randn(1, 1, keys, 16), randn(1, 1, keys, 16), randn(1, 1, 1, 16)
        fuser.check(program, *args, jitted=jitted, tolerance=1e-5)
    assert any("tl.dot" in fusion.source for fusion in fuser.fusions(jitted))


def test_the_kernel_that_a_user_asks_for_is_kept():
    def is_ours():
        args = [randn(1, 4, length, 64, dtype=BF16) for length in (1, 300, 300)]
        return any("tl.dot" in fusion.source for fusion in compiled_for_cuda(attention, *args).fusions("triton"))

    assert is_ours()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert not is_ours()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_write_at_an_index_may_read_what_it_changes(fuser, dim):
    def program(cache, position):
        cache.index_copy_(dim, position, cache.sum(dim, keepdim=True).flip(1 - dim) + position)
        return position * 2

    fuser.check(program, randn(40, 70), torch.tensor([5]), tolerance=1e-4, unfused=["mul"])
