"""Everyday jobs on well-known architectures, built from tiny random configurations (no download).

    python ../conformance/run.py --with thunder cases_models.py

Needs `transformers` (written against 5.27). Dropout is off and the optimizer is SGD, so a compiler
that only rounds differently stays well inside the tolerance.
"""

import copy
import io
import tempfile

import torch
from torch import nn
from torch.nn import functional
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTForImageClassification,
    WhisperConfig,
    WhisperForConditionalGeneration,
)
from transformers.utils import logging

logging.set_verbosity_error()
logging.disable_progress_bar()

VOCAB = 96
LEARNING_RATE = 0.02
TEXT = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TEXT, **STACK, "num_key_value_heads": 2, "max_position_embeddings": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {
    **TEXT,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
    "dropout": 0.0,
}


def roughen(model):
    """Move every weight off its initial value: unit gains, zero biases and flat attention hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def text_batch(rows, length, *, left=False, labels=False):
    """Random tokens; row `i` has `i` padding positions."""
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    mask = mask.flip(1) if left else mask
    batch = {"input_ids": torch.randint(3, VOCAB, (rows, length)) * mask, "attention_mask": mask}
    if labels:
        batch["labels"] = batch["input_ids"].masked_fill(mask == 0, -100)
    return batch


def text_batches(rows=3, length=8):
    return [text_batch(rows, length, labels=True) for _ in range(3)]


def image_batches(size):
    return [{"pixel_values": torch.randn(4, 3, size, size), "labels": torch.randint(5, (4,))} for _ in range(3)]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def outcome(model, before):
    """The final state, and each update in units of the gradient, where the tolerance cannot swallow it."""
    updates = {name: (p.detach() - before[name]) / LEARNING_RATE for name, p in model.named_parameters()}
    return {"state": snapshot(model), "updates": updates}


def train(model, compiled, batches, loss_of=lambda module, batch: module(**batch).loss):
    """One SGD step for each batch."""
    compiled.train()
    before = snapshot(model)
    optimizer = torch.optim.SGD([p for p in compiled.parameters() if p.requires_grad], lr=LEARNING_RATE)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(compiled, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    untouched = [name for name, p in model.named_parameters() if p.grad is None]
    return {"losses": losses, "without_gradient": untouched, **outcome(model, before)}


def infer(compiled, batches, field="logits"):
    """The outputs at real tokens; what a model leaves at padding positions is nobody's business."""
    compiled.eval()
    with torch.no_grad():
        outputs = [compiled(**batch) for batch in batches]
    return [(type(o).__name__, o[field][b["attention_mask"].bool()]) for o, b in zip(outputs, batches)]


def generate(model, tokens=4, **inputs):
    output = model.generate(
        **inputs,
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"tokens": output.sequences, "logits": list(output.logits)}


def autocast_step(model, compiled, batch):
    """Results of bfloat16 arithmetic are returned as bfloat16, so that they get its tolerance."""
    compiled.train()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = compiled(**batch)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return {
        "dtypes": [output.loss.dtype, output.logits.dtype, *(g.dtype for g in gradients.values())],
        "loss": output.loss.detach().bfloat16(),
        "logits": (output.logits.detach() / output.logits.detach().abs().max()).bfloat16(),
        "gradients": {name: (g / g.abs().max().clamp(min=0.1)).bfloat16() for name, g in gradients.items()},
    }


def accumulate(model, compiled, batches):
    """Two micro-batches for each clipped step, with momentum and a schedule."""
    compiled.train()
    before = snapshot(model)
    optimizer = torch.optim.SGD(compiled.parameters(), lr=LEARNING_RATE, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    losses, norms = [], []
    for count, batch in enumerate(batches, start=1):
        loss = compiled(**batch).loss / 2
        loss.backward()
        losses.append(loss.item())
        if count % 2 == 0:
            norms.append(nn.utils.clip_grad_norm_(compiled.parameters(), max_norm=0.5))
            optimizer.step()
            schedule.step()
            compiled.zero_grad(set_to_none=False)
    return {"losses": losses, "norms": norms, **outcome(model, before)}


class LowRankAdapter(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        self.enabled = True

    def forward(self, x):
        result = self.base(x)
        if self.enabled:
            result += self.up(self.down(x)) * 0.5
        return result


def add_adapters(model, *names):
    """Freeze the model and put a trainable adapter around each linear layer with one of these names."""
    model.requires_grad_(False)
    adapters = []
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name in names:
                adapters.append(LowRankAdapter(child))
                setattr(parent, name, adapters[-1])
    return adapters


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(**TEXT, **dropout, n_embd=32, n_layer=2, n_head=4, n_positions=64)
    return roughen(GPT2LMHeadModel(config))


def llama(**options):
    return roughen(LlamaForCausalLM(LlamaConfig(**DECODER, **options)))


def bert(kind, **options):
    return roughen(kind(BertConfig(**TEXT, **STACK, **NO_DROPOUT, max_position_embeddings=64, **options)))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = T5Config(**TEXT, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return roughen(T5ForConditionalGeneration(config))


def mixtral(**options):
    config = MixtralConfig(**DECODER, num_local_experts=4, num_experts_per_tok=2, **options)
    return roughen(MixtralForCausalLM(config))


# Inference


def case_gpt2_inference_at_three_shapes(compile):
    return infer(compile(gpt2()), [text_batch(2, 7), text_batch(3, 12), text_batch(1, 5), text_batch(2, 7)])


def case_llama_inference_with_and_without_padding(compile):
    """The last two batches have one shape, but only one has padding: the model branches on that."""
    full = {
        "input_ids": torch.randint(3, VOCAB, (2, 6)),
        "attention_mask": torch.ones(2, 6, dtype=torch.long),
    }
    return infer(compile(llama()), [text_batch(3, 9, left=True), full, text_batch(2, 6, left=True)])


def case_bert_hidden_states_and_attentions(compile):
    compiled = compile(bert(BertModel, attn_implementation="eager").eval())
    with torch.inference_mode():
        return [
            compiled(**text_batch(rows, length), output_hidden_states=True, output_attentions=True)
            for rows, length in [(2, 6), (4, 11)]
        ]


def case_mixtral_inference_as_routing_changes(compile):
    """One shape with different tokens, then so few tokens that an expert gets none."""
    return infer(compile(mixtral()), [text_batch(2, 7), text_batch(2, 7), text_batch(1, 1)])


# Generation


def case_gpt2_generate_on_the_compiled_module(compile):
    """What everyone tries first. A wrapper that hands `generate` to the original module also passes."""
    return generate(compile(gpt2().eval()), **text_batch(2, 5, left=True))


def case_llama_generate_with_compiled_forward(compile):
    model = llama().eval()
    model.forward = compile(model.forward)
    return [generate(model, **text_batch(2, length, left=True)) for length in (5, 8)]


def case_llama_generate_with_static_cache(compile):
    model = llama().eval()
    model.forward = compile(model.forward)
    return generate(model, **text_batch(2, 5, left=True), cache_implementation="static")


def case_gpt2_decode_loop_with_cache(compile):
    """The cache object is made inside the compiled call, then passed back in and grown."""
    compiled = compile(gpt2().eval())
    tokens, cache, seen = torch.randint(3, VOCAB, (2, 5)), None, []
    with torch.no_grad():
        for _ in range(4):
            output = compiled(input_ids=tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            seen.append((tokens, output.logits, int(cache.get_seq_length())))
    return seen, [(layer.keys, layer.values) for layer in cache.layers]


def case_t5_generate(compile):
    model = t5().eval()
    model.encoder.forward = compile(model.encoder.forward)
    model.forward = compile(model.forward)
    return generate(model, **text_batch(2, 7))


def case_whisper_train_then_generate(compile):
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    config = WhisperConfig(**SEQ2SEQ, **sizes, suppress_tokens=None, begin_suppress_tokens=None)
    model = roughen(WhisperForConditionalGeneration(config))
    model.forward = compile(model.forward)
    batches = [{"input_features": torch.randn(2, 8, 20), "labels": b["labels"]} for b in text_batches(2, 5)]
    trained = train(model, model, batches)
    return trained, generate(model.eval(), tokens=3, input_features=torch.randn(2, 8, 20))


# Training


def case_gpt2_train_with_tied_weights(compile):
    model = gpt2()
    compiled = compile(model)
    trained = train(model, compiled, text_batches())
    return trained, compiled.lm_head.weight is compiled.transformer.wte.weight


def case_llama_train_on_varying_lengths(compile):
    model = llama()
    return train(model, compile(model), [text_batch(2, length, labels=True) for length in (6, 9, 13)])


def case_t5_train(compile):
    model = t5()
    batches = [{**text_batch(2, 7), "labels": text_batch(2, 5, labels=True)["labels"]} for _ in range(3)]
    return train(model, compile(model), batches)


def case_vit_train(compile):
    config = ViTConfig(**STACK, **NO_DROPOUT, image_size=16, patch_size=4, num_labels=5)
    model = roughen(ViTForImageClassification(config))
    return train(model, compile(model), image_batches(16))


def case_resnet_train_then_evaluate(compile):
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    model = roughen(ResNetForImageClassification(config))
    compiled = compile(model)
    trained = train(model, compiled, image_batches(16))
    compiled.eval()
    with torch.no_grad():
        return trained, compiled(torch.randn(2, 3, 24, 20)).logits


def case_mixtral_train_with_balancing_loss(compile):
    model = mixtral(output_router_logits=True, router_aux_loss_coef=0.1)
    return train(model, compile(model), text_batches())


def case_llama_bfloat16_autocast(compile):
    """Then the same call outside autocast, which must be in full precision again."""
    model = llama()
    compiled, batch = compile(model), text_batch(3, 8, labels=True)
    return autocast_step(model, compiled, batch), compiled(**batch).loss


def case_llama_gradient_checkpointing(compile):
    model = llama(use_cache=False)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return train(model, compile(model), text_batches())


def case_bert_gradient_accumulation_with_clipping(compile):
    model = bert(BertForSequenceClassification, num_labels=3)
    batches = [{**text_batch(3, 8), "labels": torch.randint(3, (3,))} for _ in range(6)]
    return accumulate(model, compile(model), batches)


def case_llama_adapters_on_a_frozen_base(compile):
    """Then the adapters are switched off, as preference tuning does to get its reference model."""
    model = llama()
    adapters = add_adapters(model, "q_proj", "v_proj")
    compiled, batches = compile(model), text_batches()
    trained = train(model, compiled, batches)
    for adapter in adapters:
        adapter.enabled = False
    return trained, compiled(**batches[0]).loss.item()


def case_llama_compiled_layer_by_layer(compile):
    model = llama(use_cache=False)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = compile(layer)
    model(**text_batch(3, 8, labels=True)).loss.backward()
    return [p.grad for p in model.parameters()]


# Checkpoints


def case_bert_state_dict_round_trip(compile):
    """A checkpoint of the compiled module loads into a plain one, and the other way round."""
    compiled, batches = compile(bert(BertForMaskedLM)), [text_batch(2, 6)]
    first = infer(compiled, batches)
    file = io.BytesIO()
    torch.save(compiled.state_dict(), file)
    file.seek(0)
    plain = bert(BertForMaskedLM)
    plain.load_state_dict(torch.load(file))
    compiled.load_state_dict(bert(BertForMaskedLM).state_dict())
    return sorted(compiled.state_dict()), first, infer(plain, batches), infer(compiled, batches)


def case_gpt2_resize_vocabulary_then_save_pretrained(compile):
    """Parameters are replaced after the first compiled call."""
    compiled, batches = compile(gpt2()), [text_batch(2, 6)]
    first = infer(compiled, batches)
    compiled.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    with tempfile.TemporaryDirectory() as folder:
        compiled.save_pretrained(folder)
        reloaded = infer(GPT2LMHeadModel.from_pretrained(folder), batches)
    return first, infer(compiled, batches), reloaded


# Plain torch.nn


def classify(module, batch):
    *inputs, target = batch
    return functional.cross_entropy(module(*inputs), target)


class SentenceClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, 12, padding_idx=0)
        self.lstm = nn.LSTM(12, 16, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 5)

    def forward(self, tokens, lengths):
        x = self.embedding(tokens)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[-2], hidden[-1]], dim=1))


def case_lstm_train_on_packed_sequences(compile):
    model = SentenceClassifier()
    lengths = torch.tensor([[7, 3, 5], [2, 7, 7], [4, 1, 6]])
    batches = [(torch.randint(1, VOCAB, (3, 7)), row, torch.randint(5, (3,))) for row in lengths]
    return train(model, compile(model), batches, classify)


def case_transformer_encoder_train_then_evaluate(compile):
    """In evaluation, eager PyTorch takes its fused path."""
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, activation="gelu", batch_first=True)
    model = roughen(nn.TransformerEncoder(layer, num_layers=2))
    compiled = compile(model)

    def loss_of(module, batch):
        x, padding, target = batch
        return functional.mse_loss(module(x, src_key_padding_mask=padding)[~padding], target[~padding])

    padding = text_batch(3, 6)["attention_mask"] == 0
    batches = [(torch.randn(3, 6, 32), padding, torch.randn(3, 6, 32)) for _ in range(3)]
    trained = train(model, compiled, batches, loss_of)
    compiled.eval()
    with torch.no_grad():
        return trained, compiled(torch.randn(3, 6, 32), src_key_padding_mask=padding)[~padding]


def case_convnet_running_statistics_and_a_frozen_copy(compile):
    """A deep copy, as kept for a teacher or a best-so-far model, must not follow later training."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=4, bias=False), nn.BatchNorm2d(8), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    compiled, probe = compile(model), torch.randn(2, 3, 10, 10)
    teacher = copy.deepcopy(compiled)
    batches = [(torch.randn(rows, 3, 10, 10), torch.randint(5, (rows,))) for rows in (4, 4, 3)]
    trained = train(model, compiled, batches, classify)
    compiled.eval()
    teacher.eval()
    with torch.no_grad():
        return trained, compiled(probe), teacher(probe), snapshot(model)
