"""`flex_attention` gives eager's results, has gradients on the CPU too, and computes only the tiles that it needs."""

import math

import pytest
import torch
from support import leaf, runners, strict
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention

import thunder
from thunder_core.testing import observe
from thunder_torch_ops.higher_order import flex_attention as flex
from thunder_torch_ops.higher_order import tiling

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in (("ROWS", 16), ("BLOCK", 4), ("TILE_SCORES", 2048)):
        monkeypatch.setattr(tiling, name, size)


def dense(query, key, value, score_mod, mask_mod):
    """The definition, which autograd can differentiate."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = torch.where(mask_mod(*positions), score_mod(scores, *positions), -math.inf)
    is_hidden = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(is_hidden, 0, scores)
    return scores.softmax(-1) * ~is_hidden @ value, torch.where(is_hidden[..., 0], -math.inf, scores.logsumexp(-1))


def causal(b, h, q, k):
    return q >= k


DOCUMENTS = torch.tensor([[0] * 9 + [1] * 30 + [2] * 11, [0] * 33 + [1] * 17])

MASKS = {
    "window": and_masks(causal, lambda b, h, q, k: q - k < 6),
    "documents": lambda b, h, q, k: DOCUMENTS[b, q] == DOCUMENTS[b, k],
    "sinks by head": lambda b, h, q, k: (k < 2) | ((q - k).abs() <= h),
    "hidden rows": lambda b, h, q, k: (q > 20) & (k < q),
}


@pytest.mark.parametrize("name", MASKS)
def test_forward_and_backward(name):
    block_mask = create_block_mask(MASKS[name], 2, 4, 50, 50, "cpu", BLOCK_SIZE=16)

    def biased(slopes, table):
        return lambda score, b, h, q, k: torch.tanh(score) * slopes[h] + table[(q - k).clamp(-3, 3)]

    def attention(query, key, value, slopes, table):
        return flex_attention(query, key, value, biased(slopes, table), block_mask, enable_gqa=True, return_lse=True)

    def reference(query, key, value, slopes, table):
        return dense(query, key, value, biased(slopes, table), MASKS[name])

    args = leaf(2, 4, 50, 8), leaf(2, 2, 50, 8), leaf(2, 2, 50, 6), leaf(4), leaf(7)
    jitted = strict(attention, **({} if name == "window" else {"executors": []}))
    torch.testing.assert_close(observe(jitted, args, {}), observe(reference, args, {}), rtol=1e-4, atol=1e-4)
    if name == "window":
        mods = next(line for line in thunder.last_traces(jitted)[0].body if line.sym is flex.flex_attention).args[0]
        assert all("cpu" in runners(thunder.last_traces(tile.jitted)[-1]) for tile in (mods.forward, mods.backward))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_strides_are_eagers(dtype):
    def attention(query, key):
        block_mask = create_block_mask(causal, 2, None, query.shape[2], key.shape[2], "cpu")
        alibi = lambda score, b, h, q, k: score + (k - q) * (h + 1) / 8  # noqa: E731
        return flex_attention(query, key, key, alibi, block_mask, scale=0.3, return_aux=AuxRequest(lse=True))

    args = torch.randn(2, 20, 3, 8, dtype=dtype).transpose(1, 2), torch.randn(1, 3, 37, 8, dtype=dtype)
    actual, expected = strict(attention, executors=[])(*args), attention(*args)
    torch.testing.assert_close(actual, expected, **({"rtol": 2e-2, "atol": 2e-2} if dtype is torch.bfloat16 else {}))
    assert actual[0].stride() == expected[0].stride()


def test_hidden_keys_are_skipped_and_no_tile_is_large(monkeypatch):
    counts = []

    def counting(mods, scale, positions, *rest):
        counts.append(math.prod(map(len, positions)))
        return forward_tile(mods, scale, positions, *rest)

    forward_tile = flex._forward_tile
    monkeypatch.setattr(flex, "_forward_tile", counting)
    block_mask = create_block_mask(MASKS["window"], None, None, 256, 256, "cpu")
    x = torch.randn(2, 4, 256, 8)
    strict(lambda x: flex_attention(x, x, x, block_mask=block_mask), executors=[])(x)
    assert max(counts) <= tiling.TILE_SCORES
    assert 2 * 4 * 256 * 6 < sum(counts) <= 2 * 4 * 256 * (16 + 8)


def test_a_mask_follows_the_tensor_that_it_reads_and_the_length_may_change():
    limit = torch.tensor(5)
    mask_mod = lambda b, h, q, k: k < limit  # noqa: E731
    jitted = strict(lambda x, block_mask: flex_attention(x, x, x, block_mask=block_mask), executors=[])
    for length, visible in ((60, 5), (60, 50), (70, 20), (90, 80)):
        limit.fill_(visible)
        x = torch.randn(1, 2, length, 4)
        found = jitted(x, create_block_mask(mask_mod, None, None, length, length, "cpu", BLOCK_SIZE=16))
        torch.testing.assert_close(found, dense(x, x, x, lambda score, *_: score, mask_mod)[0])
    assert thunder.cache_misses(jitted) == 2


def test_a_training_step_and_a_second_derivative():
    def step(attention):
        def run(x):
            loss = attention(x).square().mean()
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            return slope if loss > 0 else -slope

        return run

    compiled = strict(step(lambda x: flex_attention(x, x, x)), executors=[])
    reference = step(lambda x: torch.softmax(x @ x.mT / 2, -1) @ x)
    x = leaf(1, 2, 40, 4)
    torch.testing.assert_close(observe(compiled, (x,), {}), observe(reference, (x,), {}))


def test_a_mask_of_another_length_raises_eagers_error():
    block_mask = create_block_mask(causal, None, None, 8, 8, "cpu")
    with pytest.raises(ValueError if torch.__version__ < "2.14" else RuntimeError, match="block_mask was created for"):
        thunder.jit(lambda x: flex_attention(x, x, x, block_mask=block_mask))(torch.randn(1, 1, 9, 4))
