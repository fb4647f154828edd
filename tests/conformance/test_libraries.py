"""Libraries that people use with their models."""

import pytest
import torch
from conformance.cases_models import bert, gpt2, llama, text_batch
from conformance.judging import assert_like_eager, strict

import thunder

transformers = pytest.importorskip("transformers")


def test_einops():
    einops = pytest.importorskip("einops")
    functions = []

    def fn(x):
        heads = einops.rearrange(x, "b n (h d) -> b h n d", h=2)
        scores = einops.einsum(heads, heads, "b h i d, b h j d -> b h i j")
        packed, _ = einops.pack([einops.reduce(scores, "b h i j -> b i", "mean"), x], "b n *")
        return einops.repeat(packed, "b n c -> b n (c 2)")

    def case(compile):
        functions.append(compile(fn))
        return [functions[-1](torch.randn(2, n, 4)) for n in range(3, 9)]

    fn(torch.ones(2, 2, 4))  # the first call sets up einops' backend
    assert_like_eager(case)
    assert thunder.cache_misses(functions[-1]) == 2


def test_lora_adapters():
    peft = pytest.importorskip("peft")

    def case(compile):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
        compiled, batch = compile(model), text_batch(2, 5, labels=True)
        compiled(**batch).loss.backward()
        with model.disable_adapter():
            return compiled(**batch).loss, [p.grad for p in model.parameters()]

    assert_like_eager(case)


def test_generating_compiles_two_entries():
    model, prompt = gpt2().eval(), text_batch(1, 5)
    compiled, options = strict(model, executors=()), {"do_sample": False, "min_new_tokens": 20, "max_new_tokens": 20}
    assert torch.equal(compiled.generate(**prompt, **options), model.generate(**prompt, **options))
    assert thunder.cache_misses(compiled) == 2  # for the prompt, and for every later token


def test_the_trainer(tmp_path):
    pytest.importorskip("accelerate")

    def case(compile):
        model, batch = bert(transformers.BertForMaskedLM), text_batch(4, 6, labels=True)
        rows = [{name: tensor[row] for name, tensor in batch.items()} for row in range(4)]
        settings = {"per_device_train_batch_size": 2, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
        compiled = compile(model)
        transformers.Trainer(compiled, arguments, train_dataset=rows).train()
        assert compiled is model or thunder.cache_hits(compiled) > 0
        return model.state_dict()

    assert_like_eager(case)


@pytest.mark.filterwarnings("ignore")
def test_pytorch_lightning():
    lightning = pytest.importorskip("pytorch_lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, x):
            return self.layer(x).tanh()

        def training_step(self, batch, index):
            loss = self(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def case(compile):
        model = Model()
        compiled = compile(model)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
            compiled, torch.utils.data.DataLoader(torch.randn(6, 3), 2)
        )
        assert compiled is model or thunder.cache_hits(compiled) == 2
        return model.state_dict()

    assert_like_eager(case)


def test_generating_with_adapters_and_with_an_encoder():
    peft = pytest.importorskip("peft")
    sizes = {"vocab_size": 100, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    options = {**text_batch(1, 5), "min_new_tokens": 3, "max_new_tokens": 3}
    for model, part in ((adapted.eval(), "self.base_model.model"), (t5.eval(), "self.encoder")):
        compiled = strict(model, executors=())
        assert torch.equal(compiled.generate(**options), model.generate(**options))
        assert list(thunder.explain(compiled).parts) == [part]
