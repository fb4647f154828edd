"""Tiny random `transformers` models of many architectures, with a batch for each.

As a script, it prints the table of docs/frontend.md.
"""

import copy
import sys
import warnings

import torch
import transformers

import thunder

VOCAB = 99
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embed_dim", "embedding_size", "emb_dim"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "d_inner", "dff"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "num_local_experts", "num_experts"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "rotary_dim"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "patch_size"), 8),
    "vocab_size": VOCAB,
    "image_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

CAUSAL = {
    **{name: {} for name in ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi")},
    **{name: {} for name in ("phi3", "opt", "bloom", "gptj", "gpt_neox", "gpt_bigcode", "codegen", "falcon", "olmo")},
    **{name: {} for name in ("olmo2", "stablelm", "starcoder2", "cohere", "granite", "mpt", "xglm", "biogpt")},
    **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "mamba")},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}
MASKED = {
    name: {}
    for name in ("bert", "roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet", "modernbert", "roformer")
}
SEQ2SEQ = {name: {"decoder_start_token_id": 1} for name in ("t5", "mt5", "bart", "mbart", "pegasus", "m2m_100")}
VISION = {
    **{name: {} for name in ("vit", "beit", "dinov2")},
    "resnet": {**STAGES, "embedding_size": 8},
    "convnext": {**STAGES, "num_stages": 2, "patch_size": 4},
    "swin": {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 4},
    "mobilenet_v2": {"depth_multiplier": 0.1},
}
ARCHITECTURES = [*CAUSAL, *MASKED, *SEQ2SEQ, *VISION]


def tiny_config(name, overrides):
    kind = type(transformers.AutoConfig.for_model(name))
    defaults = kind().to_dict()
    settings = {key: value for key, value in SIZES.items() if key in defaults}
    settings |= {key: 0.0 for key, value in defaults.items() if "drop" in key and isinstance(value, float)}
    return kind(**settings | overrides)


def build(name):
    """A model in training mode, and a batch with labels."""
    torch.manual_seed(0)
    if name in VISION:
        model = transformers.AutoModelForImageClassification.from_config(tiny_config(name, VISION[name]))
        return model.train(), {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}
    auto = "CausalLM" if name in CAUSAL else "MaskedLM" if name in MASKED else "Seq2SeqLM"
    config = tiny_config(name, (CAUSAL | MASKED | SEQ2SEQ)[name])
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    tokens = torch.randint(3, VOCAB, (2, 7)) * mask
    return model.train(), {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def _step(model, batch):
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, {name: parameter.grad for name, parameter in model.named_parameters()}


def compare_with_eager(name):
    """Check a forward and a backward pass against eager's, and return the reasons for any fallback."""
    model, batch = build(name)
    if name in VISION:  # batch norm over so few pixels is too ill-conditioned to compare in single precision
        model, batch["pixel_values"] = model.double(), batch["pixel_values"].double()
    jitted = thunder.jit(copy.deepcopy(model))
    torch.testing.assert_close(_step(jitted, batch), _step(model, batch), rtol=1e-4, atol=1e-4)
    return [fallback.reason for fallback in thunder.compile_stats(jitted).fallbacks]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1:] or ARCHITECTURES:
        try:
            verdict = "; ".join(compare_with_eager(name)) or "whole"
        except Exception as error:
            verdict = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(f"| {name} | {verdict} |", flush=True)
