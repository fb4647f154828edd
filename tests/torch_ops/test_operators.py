import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, names, strict

import thunder
from thunder_core import Tag
from thunder_torch_ops import private
from thunder_torch_ops.definition import language, resolve
from thunder_torch_ops.ops import activations, binary, unary


def symbols_of(module):
    found = (value for value in vars(module).values() if getattr(value, "id", None) in language.symbols)
    return sorted({symbol.name: symbol for symbol in found if resolve(symbol.id)}.values(), key=lambda s: s.name)


CLASSES = torch.arange(12) % 16
SPECIAL = {
    "polygamma": lambda a, b: torch.polygamma(2, a),
    "where": lambda a, b: torch.where(a > 0.5, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0.5, 2.0),
    "clamp": lambda a, b: a.clamp(b / 2, b),
    "lerp": lambda a, b: a.lerp(b, a),
    "addcmul": lambda a, b: a.addcmul(a, b, value=2),
    "addcdiv": lambda a, b: a.addcdiv(a, b, value=2),
    "threshold": lambda a, b: F.threshold(a, 0.5, 2.0),
    "prelu": lambda a, b: F.prelu(a, b[0]),
    "copy_": lambda a, b: a.copy_(b),
    "fill_": lambda a, b: a.fill_(2) + b,
    "zero_": lambda a, b: a.zero_() + b,
    "acosh": lambda a, b: (a + 1).acosh(),
    "zeta": lambda a, b: torch.special.zeta(a + 1.5, b),
}


def pointwise(symbol, arity):
    function = resolve(symbol.id)
    if symbol.name.startswith("bitwise"):
        return lambda a, b: function(*((x * 9).long() for x in (a, b)[:arity]))
    return SPECIAL.get(symbol.name, lambda a, b: function(*(a, b)[:arity]))


PROGRAMS = {
    symbol.name: pointwise(symbol, arity)
    for module, arity in ((unary, 1), (activations, 1), (binary, 2))
    for symbol in symbols_of(module)
}
for name in ("sum", "prod", "mean", "var", "std", "amax", "amin", "argmax", "argmin", "all", "any", "logsumexp"):
    PROGRAMS[name] = lambda a, b, name=name: getattr(torch, name)(a, 1)
for name in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy", "cosine_similarity"):
    PROGRAMS[name] = getattr(F, name)
PROGRAMS |= {
    "softmax": lambda a, b: a.softmax(1) + b.log_softmax(0),
    "layer_norm": lambda a, b: F.layer_norm(a, (16,), b[0], b[1]),
    "rms_norm": lambda a, b: F.rms_norm(a, (16,), b[0]),
    "group_norm": lambda a, b: F.group_norm(a, 2, b[0], b[1]),
    "instance_norm": lambda a, b: F.instance_norm(a.view(3, 4, 16)),
    "batch_norm": lambda a, b: F.batch_norm(a, None, None, b[0], b[1], True) + F.batch_norm(a, b[2], b[3]),
    "cross_entropy": lambda a, b: F.cross_entropy(a, CLASSES, b[0]),
    "nll_loss": lambda a, b: F.nll_loss(a, CLASSES),
    "binary_cross_entropy_with_logits": F.binary_cross_entropy_with_logits,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cpu_fuses_an_operator_with_its_neighbours(name):
    def program(a, b):
        return PROGRAMS[name](a * 0.8 + 0.1, b * 0.8 + 0.1) * 2

    jitted = assert_like_eager(program, torch.rand(12, 16), torch.rand(12, 16), tolerance=1e-4)
    assert names(thunder.last_traces(jitted)[-1]) == ["cpu_fusion_0"]


def test_a_gap_in_a_decomposition_costs_only_speed(monkeypatch):
    monkeypatch.setattr(unary.sin, "meta", lambda input: input.cos().convert(torch.float64))
    jitted = assert_like_eager(torch.sin, torch.rand(3))
    assert Tag.OPAQUE in thunder.last_traces(jitted)[0].body[0].tags


def test_an_opaque_operator_has_eagers_strides_aliasing_and_writes():
    def program(x, image):
        alias = torch.einsum("ii->i", x)
        alias.mul_(2)
        x.renorm_(2, 0, 1.0)
        return alias, torch.linalg.svd(x).U.abs(), F.adaptive_max_pool2d(image, 2)

    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert_like_eager(program, torch.randn(3, 3), image)
    x = torch.randn(3, 3)
    got, want = strict(program)(x, image), program(x.clone(), image)
    assert [t.stride() for t in got] == [t.stride() for t in want] and got[0].data_ptr() == x.data_ptr()


def test_a_custom_operator_runs_once_for_each_call():
    calls = []

    @torch.library.custom_op("thunder_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 3

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda ctx, grad: grad * 7)
    x, jitted = torch.ones(2, requires_grad=True), strict(lambda x: counted(x) + 1)
    for _ in range(2):
        jitted(x).sum().backward()
    assert len(calls) == 2 and x.grad.tolist() == [14, 14]


def test_a_size_that_depends_on_data_needs_no_entry_of_its_own():
    jitted = strict(lambda x: (x[x > 0] * 2).sum())
    for count in range(2, 9):
        assert jitted((torch.arange(10) < count).float()).item() == 2 * count
    assert thunder.cache_misses(jitted) == 1


def test_float8_and_grouped_products_are_symbols():
    a, b, one = (
        torch.randn(16, 16).to(torch.float8_e4m3fn),
        torch.randn(16, 16).to(torch.float8_e4m3fn).T,
        torch.ones(()),
    )
    scaled = assert_like_eager(lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.float32), a, b)
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    grouped = assert_like_eager(lambda a, b: torch._grouped_mm(a, b, offsets), torch.randn(16, 8), torch.randn(2, 8, 8))
    assert [thunder.last_traces(f)[0].body[0].sym for f in (scaled, grouped)] == [
        thunder.torch.scaled_mm,
        thunder.torch.grouped_mm,
    ]


def test_private_api_behaves_as_assumed():
    seen, x = [], torch.ones(2)
    with private.AtenWatcher(lambda operator, args, kwargs: seen.append(operator) or operator(*args, **kwargs)):
        x.add_(1)
    assert private.written_arguments(seen[0]) == ["self"] and private.is_operator(seen[0])
    assert private.parameter_types(seen[0]) == {"self": "Tensor", "other": "Tensor", "alpha": "number"}
    assert private.base_name(seen[0]) == "add_" and private.has_results(seen[0])
    assert torch.ops.aten.add_.Scalar in private.overloads_of(seen[0])
    assert private.identity_of(x.untyped_storage()) == private.storage_identity(x)
    assert private.storage_without_memory(2**50, x.device).nbytes() == 2**50 and not private.is_zero(x)
    with (
        torch.inference_mode(),
        private.AtenWatcher(lambda operator, args, kwargs: seen.append(operator) or x.detach()),
    ):
        x.narrow(0, 0, 1)
    assert seen[-1] is torch.ops.aten.slice.Tensor
    assert private.storage_identity(x[1:]) == private.storage_identity(x) != private.storage_identity(x + 0)
    assert private.is_native_operator(torch.linalg.inv) and not private.is_native_operator(print)
    assert private.is_plain_leaf(x.requires_grad_()) and not private.is_plain_leaf(x * 2)


@pytest.mark.parametrize(
    "program",
    [lambda x: x.sum_to_size(1, 4), lambda x: x.sum_to_size((4,)), lambda x: x.sum_to_size(()), lambda x: x[0].t()],
)
def test_forms_that_need_no_opaque_symbol(program):
    jitted = assert_like_eager(program, torch.randn(3, 4, requires_grad=True))
    assert not any(Tag.OPAQUE in line.tags for line in thunder.last_traces(jitted)[0].body)


def test_a_list_of_tensors_is_no_bug_of_a_decomposition():
    jitted = assert_like_eager(lambda x: torch.atleast_2d([x, x[0]]), torch.randn(3))
    assert "not decomposed: a list of tensors" in str(thunder.explain(jitted))
