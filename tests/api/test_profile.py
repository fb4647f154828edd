"""What `thunder.profile` finds. No test relies on how long anything takes."""

import copy
import json
import random
import re
import threading
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from support import leaf, strict
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import thunder
from thunder.cli import main
from thunder.profiling import runs
from thunder.profiling.results import without_numbers
from thunder_autodiff.chunking import rewriting
from thunder_core.ir.watching import is_watched

MB = 1 << 20


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_ROUNDS", 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 64, bias=False)
        self.down = nn.Linear(64, 16, bias=False)

    def forward(self, x):
        hidden = self.up(x).tanh()
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()

    def repeat(self, x):
        return [self.layers[1](x) for _ in range(4)]


UP = "hidden = self.up(x).tanh()"
DOWN = "return x + self.down(hidden)"
PRODUCT = 2 * 32 * 16 * 64


def by_text(found):
    return {cost.location.text: cost for cost in found.lines}


def flops_of(found, is_backward):
    return sum(step.flops for step in found.steps if step.is_backward == is_backward)


def held(found, kind):
    return {h.location.text if h.location else None: h.bytes for h in found.memory.holders if h.kind == kind}


@pytest.mark.parametrize("executors", [["cpu"], []], ids=["fused", "library"])
def test_a_modules_lines_forward_and_backward(executors):
    found = thunder.profile(strict(Stack(), executors=executors), leaf(32, 16))
    assert (flops_of(found, False), flops_of(found, True)) == (6 * PRODUCT, 12 * PRODUCT)
    assert ("cpu" in found.executors) == bool(executors)
    for text in (UP, DOWN):
        line = by_text(found)[text]
        assert min(line.forward_seconds, line.backward_seconds, line.eager_seconds, line.bytes) > 0
    assert {"layers.*.up", "layers.*.down", "layers.*", "Stack"} == {cost.name for cost in found.modules}
    assert by_text(found)[DOWN].module == "layers.*"
    assert {f"layers.{n}.up" for n in range(3)} < {where.module for step in found.steps for where, _ in step.sources}
    located = sum(step.seconds for step in found.steps if step.location)
    for costs in (found.lines, found.modules, found.kernels):
        assert sum(cost.seconds for cost in costs) == pytest.approx(located)
        assert [cost.seconds for cost in costs] == sorted((cost.seconds for cost in costs), reverse=True)
    assert found.timeline_seconds == pytest.approx(sum(found.executors.values()))
    assert {"tracing", "autodiff", "claiming and building kernels"} < found.compiling.keys()


def test_the_bytes_and_the_arithmetic_of_library_calls():
    def program(image, kernel, query, table, rows):
        convolved = F.conv2d(image, kernel)
        mixed = F.scaled_dot_product_attention(query, query, query)
        return convolved, mixed, F.embedding(rows, table)

    tensors = [torch.randn(shape) for shape in ((1, 2, 8, 8), (4, 2, 3, 3), (1, 2, 5, 8), (1000, 4))]
    found = thunder.profile(strict(program, executors=[]), *tensors, torch.tensor([1, 2]))
    convolution, attention, lookup = (step for step in found.steps if step.location)
    assert (convolution.flops, convolution.bytes) == (2 * 4 * 36 * 18, 4 * (128 + 72 + 144))
    assert attention.flops == 2 * 2 * 2 * 5 * 5 * 8
    assert (lookup.flops, lookup.bytes) == (0, 16 + 32 + 32)
    rates = found.machine
    least = max(convolution.bytes / rates.bytes_per_second, convolution.flops / rates.flops_per_second["float32"])
    assert convolution.least_seconds == least


@pytest.mark.parametrize("rows", [5, 200])
def test_a_fusions_figures_follow_symbolic_sizes(rows):
    jitted = strict(lambda x, weight: F.linear(x, weight).tanh(), cache="symbolic values")
    weight = torch.randn(24, 16)
    jitted(torch.randn(3, 16), weight)
    found = thunder.profile(jitted, torch.randn(rows, 16), weight)
    assert thunder.cache_misses(jitted) == 1
    assert sum(step.flops for step in found.steps if step.executor == "cpu") == 2 * rows * 16 * 24
    assert sum(step.bytes for step in found.steps) >= 4 * (rows * 16 + 24 * 16 + rows * 24)


@pytest.mark.parametrize("is_whole", [False, True], ids=["around a jitted module", "jitted whole"])
def test_a_step_with_its_own_backward(is_whole):
    model = Stack()
    inner = model if is_whole else strict(model)

    def step(x):
        loss = inner(x)
        loss.backward()
        return loss

    found = thunder.profile(strict(step, executors=[]) if is_whole else step, torch.randn(32, 16))
    assert (flops_of(found, False), flops_of(found, True)) == (6 * PRODUCT, 11 * PRODUCT)
    assert UP in held(found, "saved for backward")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_backward_starts_from_the_loss_and_stops_at_the_arguments():
    def program(x, weight):
        return {"loss": x.sin().sum(), "logits": x @ weight}

    source = leaf(8, 8)
    x = source.exp()
    found = thunder.profile(program, x, weight=leaf(8, 8))
    assert any(step.is_backward for step in found.steps) and flops_of(found, True) == 0
    x.sum().backward()
    torch.testing.assert_close(source.grad, source.exp())


def test_a_model_that_is_all_pytorchs_with_a_jagged_result():
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    found = thunder.profile(nn.Linear(8, 4), x)
    (line,) = found.lines
    assert line.location.function == "Linear.forward" and line.eager_seconds > 0
    assert flops_of(found, True) == 2 * 5 * 8 * 4


def test_who_holds_the_memory():
    def program(x, weight):
        wide = (x @ weight).tanh()
        return (wide @ weight.T).sum()

    x, weight = torch.randn(1024, 8), nn.Parameter(torch.randn(8, 1024))
    found = thunder.profile(strict(program, executors=[]), x, weight)
    memory = found.memory
    assert held(found, "saved for backward") == {"wide = (x @ weight).tanh()": 4 * MB}
    assert held(found, "parameter") == held(found, "input or buffer") == {None: x.nbytes}
    assert memory.before == 2 * x.nbytes and memory.peak_step.is_backward
    assert memory.peak == sum(holder.bytes for holder in memory.holders)
    assert memory.peak == max(sum(levels.values()) for _, levels in memory.curve)
    assert memory.peak // MB == memory.eager_peak // MB == 12  # `wide`, its gradient, and that of the product
    assert memory.curve[-1][1]["gradient"] == weight.nbytes and memory.curve[-1][1]["saved for backward"] == 0


def test_a_kernels_temporaries_and_its_pooled_results_count():
    def program(x):
        wide = x.sin().cumsum(0)
        return (wide - wide.mean()).cumsum(1)

    jitted = strict(program)
    found = thunder.profile(jitted, torch.randn(512, 512))
    (fusion,) = (line.sym.fusion for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion)
    assert sum(held(found, "kernel's scratch").values()) == fusion.spec.launch["temporary_bytes"] >= MB
    assert held(found, "intermediate") == {"return (wide - wide.mean()).cumsum(1)": MB}


def test_the_state_is_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count = self.count + 1
            return x

    class Cache:
        def __init__(self):
            self.keys = []

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Counting())
    compiled, optimizer = strict(model), torch.optim.Adam(model.parameters())
    generator = torch.Generator()

    def step(x, cache):
        x.add_(torch.rand(4, generator=generator) * random.random())
        cache.keys.append(x)
        assert len(cache.keys) == 1
        compiled(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] /= 2

    x, cache = torch.randn(8, 4), Cache()
    step(x, Cache())
    grad = model[0].weight.grad = torch.ones(4, 4)

    def state():
        grads = [parameter.grad for parameter in model.parameters()]
        generators = torch.get_rng_state(), generator.get_state(), random.getstate()[1]
        return copy.deepcopy((x, model.state_dict(), optimizer.state_dict(), grads, generators, cache.keys))

    before = state()
    found = thunder.profile(step, x, cache)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model[0].weight.grad is grad and "cpu" in found.executors


def test_an_error_is_the_programs_own_and_leaves_no_sign():
    def program(x):
        x.add_(1)
        raise KeyError("mine")

    x = torch.zeros(3)
    with pytest.raises(KeyError, match="mine"):
        thunder.profile(program, x)
    assert not x.any() and not is_watched()


def test_what_cannot_be_profiled():
    with pytest.raises(TypeError, match="not int"):
        thunder.profile(3)
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="under another profiler"):
        thunder.profile(torch.sin, torch.ones(1))


def test_what_ran_as_python():
    def inner(x):
        return (x @ x).tanh()

    def program(x):
        threading.get_native_id()
        return inner(x)

    found = thunder.profile(program, torch.randn(256, 256))
    (function,) = found.uncompiled
    assert "get_native_id" in function.reason and function.location.text == "threading.get_native_id()"
    assert function.seconds > 0 and by_text(found)["return (x @ x).tanh()"].flops == 2 * 256**3
    assert "Ran as Python" in str(found)


def test_the_parts_that_a_method_calls():
    compiled = strict(Stack())
    with torch.no_grad():
        found = thunder.profile(compiled.repeat, torch.randn(32, 16))
    assert flops_of(found, False) == 8 * PRODUCT and found.compiling["tracing"] > 0
    assert by_text(found)[UP].eager_seconds > 0


def test_the_lines_of_a_subprogram():
    def taken(x):
        return x @ x

    def program(x):
        return torch.cond(x.sum() > 0, taken, lambda x: x.cos(), (x,))

    found = thunder.profile(strict(program), torch.ones(8, 8, requires_grad=True))
    assert by_text(found)["return x @ x"].flops == 3 * 2 * 8**3
    assert {cost.location.filename for cost in found.lines} == {__file__}
    assert {cost.calls for cost in found.kernels if "cond" in cost.name} == {1}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_lines_of_flex_attention():
    def slope(score, batch, head, row, column):
        return score + (row - column) * 0.1

    def program(query):
        return flex_attention(query, query, query, score_mod=slope)

    lines = by_text(thunder.profile(strict(program), torch.randn(1, 2, 32, 16)))
    assert lines["return flex_attention(query, query, query, score_mod=slope)"].flops > 0
    assert lines["return score + (row - column) * 0.1"].seconds > 0


def test_the_lines_of_a_loss_in_chunks(monkeypatch):
    monkeypatch.setattr(rewriting, "SMALLEST_BYTES", 0)
    monkeypatch.setitem(rewriting.FEWEST_ROWS, "cpu", 16)

    def program(x, weight, targets):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits, targets)

    found = thunder.profile(strict(program), leaf(64, 8), leaf(200, 8), torch.randint(200, (64,)))
    assert any("in_chunks" in step.name for step in found.steps)
    assert by_text(found).keys() == {"logits = F.linear(x, weight)", "return F.cross_entropy(logits, targets)"}
    products = [cost for cost in found.kernels if cost.flops]
    assert sum(cost.flops for cost in products) == 3 * 2 * 64 * 8 * 200 and min(cost.calls for cost in products) >= 4
    assert by_text(found)["logits = F.linear(x, weight)"].flops > 0


def test_layers_that_share_a_fusion_keep_their_own_lines_when_it_runs_in_pieces():
    def program(x):
        y = torch.sort(F.scaled_dot_product_attention(x, x, x).tanh()).values
        return torch.sort(F.scaled_dot_product_attention(y, y, y).tanh()).values

    jitted = strict(program, cache="symbolic values", executors=["cpu"])
    jitted(torch.randn(1, 2, 5, 4))
    assert len({line.sym.python_impl for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion}) == 1
    found = thunder.profile(jitted, torch.randn(1, 2, 2100, 4))
    assert [cost.flops for cost in found.kernels if "torch scaled_dot" in cost.name] == [2 * 2 * 2100**2 * 8] * 2


def test_every_rank_makes_as_many_calls(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_ROUNDS", 15)
    monkeypatch.setattr(runs, "_has_other_ranks", lambda: True)
    jitted = strict(lambda x: x.sin() * 2)
    counts = []
    for seconds in (0, 1000):  # as for a slow rank and a fast one
        monkeypatch.setattr(runs, "_SECONDS_FOR_ROUNDS", seconds)
        calls = []
        thunder.profile(lambda x, log=calls.append: log(jitted(x)), torch.ones(4))
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_a_program_that_was_saved(tmp_path):
    model, x = Stack(), torch.randn(32, 16)
    first = strict(model)
    first(x).backward()
    thunder.save_program(first, tmp_path / "program")
    second = strict(model)
    thunder.load_program(second, tmp_path / "program")
    found = thunder.profile(second, x)
    assert "loading from disk" in found.compiling and "tracing" not in found.compiling
    assert by_text(found)[UP].module == "layers.*" and flops_of(found, True) == 11 * PRODUCT


def test_other_threads_go_on_as_they_were():
    other, x = strict(lambda x: x.cos() * 2), torch.ones(4)
    other(x)
    inner = strict(lambda x: x.sin() * 2)
    calls = []

    def program(x):
        thread = threading.Thread(target=lambda: calls.append(other(x)))
        thread.start()
        thread.join()
        return inner(x)

    found = thunder.profile(program, x)
    assert thunder.cache_hits(other) == len(calls) and len(found.lines) == 1


@pytest.mark.parametrize(
    ("path", "summed"),
    [("layers.12.mlp", "layers.*.mlp"), ("0.1", "*.*"), ("blocks[3].fc1", "blocks[*].fc1"), ("conv2.3x3", "conv2.3x3")],
)
def test_repeated_layers_have_one_name(path, summed):
    assert without_numbers(path) == summed


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


def test_the_page_links_to_the_source_and_keeps_the_users_text_as_text(tmp_path):
    hostile = "\"'><script onload=x>&amp;\x1b[2J"
    path = tmp_path / f"{hostile}.py"
    path.write_text(f"def forward(self, x):\n    return self.parts[self.key](x).tanh()  # {hostile}\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    model = type(hostile, (nn.Module,), {"forward": scope["forward"], "key": hostile})()
    model.parts = nn.ModuleDict({hostile: nn.Linear(8, 8)})

    found = thunder.profile(strict(model), torch.randn(4, 8))
    page = Page(found.save(tmp_path / "page.html").read_text())
    assert "script" not in page.tags and not page.values("onload") and not page.values("src")
    assert f"{hostile}.py:2" in page.text and f"# {hostile}" in page.text
    assert any(f"{hostile}.py:2" in title for title in page.values("title"))
    targets = {link.removeprefix("#") for link in page.values("href")}
    assert targets and targets <= set(page.values("id"))
    assert "\x1b" not in str(found)


def test_the_page_of_a_long_call_stays_small(tmp_path):
    jitted = strict(lambda x: x.sin() * 2)
    found = thunder.profile(lambda x: [jitted(x) for _ in range(1500)], torch.ones(4))
    page = Page(found.save(tmp_path / "page.html").read_text())
    assert len(found.steps) > 6000 and page.values("class").count("step") <= 4001


def test_a_call_that_computes_nothing(tmp_path):
    found = thunder.profile(lambda: None)
    assert found.lines == [] and found.memory.peak == 0
    assert "0 B" in str(found) and "0 B" in found.save(tmp_path / "page.html").read_text()


def test_the_command(tmp_path, capsys):
    file = tmp_path / "work.py"
    file.write_text("import torch\ndef make():\n    return (lambda x: (x @ x).tanh()), (torch.randn(8, 8),)\n")
    assert main(["profile", f"{file}:make", "--html", str(tmp_path / "page.html")]) == 0
    assert re.search(r"Source lines\n.*\n.* work\.py:3 ", capsys.readouterr().out)
    assert "work.py:3" in (tmp_path / "page.html").read_text()
    assert main(["profile", f"{file}:make", "--json"]) == 0
    (line,) = json.loads(capsys.readouterr().out)["lines"]
    assert (line["location"]["lineno"], line["flops"]) == (3, 2 * 8**3)
    assert main(["profile", f"{file}:make", "--html", str(tmp_path / "missing" / "page.html")]) == 2
    assert "no such folder" in capsys.readouterr().err
