"""Real models stop recompiling."""

import random

import pytest
import torch
from conformance.judging import strict

import thunder

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub


def test_distilgpt2_generates_64_tokens_with_three_entries():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")("Once upon a", return_tensors="pt")
    compiled, options = strict(model), {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64}
    assert torch.equal(compiled.generate(**prompt, **options), model.generate(**prompt, **options))
    assert thunder.cache_misses(compiled) <= 3, thunder.compile_stats(compiled).recompilations


@pytest.mark.parametrize("fewest_rows", [2, 1])
def test_minilm_takes_50_shapes_with_three_entries(fewest_rows):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    compiled = strict(model)
    shapes = [(rows, length) for rows in range(fewest_rows, 7) for length in range(4, 30)]
    for rows, length in random.Random(0).sample(shapes, 50):
        mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % 3).long()
        batch = {"input_ids": torch.randint(1000, 9000, (rows, length)) * mask, "attention_mask": mask}
        with torch.no_grad():
            torch.testing.assert_close(compiled(**batch)[0], model(**batch)[0], rtol=1e-4, atol=1e-4)
    assert thunder.cache_misses(compiled) <= 3, thunder.compile_stats(compiled).recompilations
