"""The steps of a random tensor program, as templates of Python.

`{a}` and `{b}` are earlier values, `{d}` and `{e}` axes of `{a}`, `{dims}` several, `{n}` a small count, `{i}` a
position on `{d}`, and `{at}` a subscript up to that axis. Eager says whether a step is valid.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Kind:
    """What may be assumed of a step, so that rounding is never taken for a fault, nor a fault for rounding."""

    templates: str
    weight: int
    rounds: bool = False  # its result may differ from eager's in the last bits
    needs_exact: bool = False  # it or its gradient jumps or is steep, which would magnify such a difference
    needs_finite: bool = False  # PyTorch leaves its result for NaN and infinity undefined
    writes: bool = False


SMOOTH = """
    {a} + {b} | {a} - {b} | {a} * {b} | {a} * {number} | {number} - {a} | {a} + {number} | -{a} | {a}.square() | {a} / 4
    torch.add({a}, {b}, alpha=2) | torch.addcmul({a}, {a}, {b}) | {a}.clone() | {a}.contiguous() | {a}.detach()
    {a}.to(torch.{floating}) | {a}.type_as({b} * 0.5) | torch.zeros_like({a}) | torch.full_like({a}, 2) + {b}
    {a}.sum({dims}, keepdim={flag}) | {a}.sum() | {a} - {a}.sum({d}, keepdim=True) | {a}.cumsum({d})
    {a} * {a}.shape[{d}] | {a} + torch.arange({a}.shape[-1]) % 3 | {a}.tril({n} - 2) | {a} @ {b}.transpose(-1, -2)
"""
ROUNDING = """
    {a}.tanh() | {a}.sigmoid() | {a}.sin() | {a}.cos() | {a}.erf() | F.silu({a}) | F.gelu({a}.nan_to_num(0, 4, -4))
    F.softplus({a}) | {a} / 3 | {a}.mean({dims}, keepdim={flag}) | {a}.softmax({d}) | {a}.log_softmax({d})
"""
STEEP = """
    {a}.clamp(max=3).exp() | {a}.abs().sqrt() | {a}.log() | {a}.log1p() | ({a} + 0.0).rsqrt() | {a} / ({b} + 0.0)
    ({a} + 0.0).reciprocal() | {a}.var({dims}, correction={n} % 2, keepdim={flag}) | {a}.logsumexp({d}) | {a} ** 3
    torch.linalg.vector_norm({a}, dim={d}) | F.layer_norm({a}, {a}.shape[-1:], eps=0.5) | torch.lerp({a}, {b}, 0.25)
"""
JUMPING = """
    {a}.abs() | {a}.relu() | {a}.sign() | {a}.floor() | {a}.round() | {a}.trunc() | {a}.clamp(-1, 2)
    {a}.clamp(min={b}) | torch.maximum({a}, {b}) | torch.minimum({a}, {b}) | {a} > {b} | {a} == {b}
    {a} <= {number} | {a} != {a} | torch.where({a} > 0, {a}, {b}) | torch.where({b} < 1, {number}, {a})
    {a}.masked_fill({b} > 0, {number})
    {a} % 3 | {a}.fmod(-2) | {a} // 2 | {a} & {b} | {a} ^ {b} | ~{a} | {a}.logical_or({b}) | {a}.bool() | {a}.isinf()
    {a}.nan_to_num(1, 2, 3) | F.leaky_relu({a}, 0.25) | F.hardtanh({a}.nan_to_num(0, 4, -4))
    {a}.amax({dims}, keepdim={flag})
    {a}.amin({dims}) | {a}.max({d}).values | {a}.min({d}, keepdim=True).indices | {a}.argmax({d}) | {a}.max()
    {a}.any({d}) | {a}.all() | {a}.count_nonzero({d}) | {a}.sort(dim={d}, stable=True).values | {a}[{a} > 0]
    {a}.sign().prod({d}) | {a}.nansum({d})
"""
TO_INTEGERS = """
    {a}.to(torch.{signed}) | {a}.abs().clamp(max=99).to(torch.uint8)
    {a}.gather({d}, {b}.long() % {a}.shape[{d}]) | {a}.scatter_add({d}, {b}.long() % {a}.shape[{d}], {a})
    {a}[{b}.flatten()[:3].long() % {a}.shape[0]] | {a}[{at}{b}.flatten()[:5].long() % {a}.shape[{d}] - {a}.shape[{d}]]
"""
VIEWS = """
    {a}.transpose({d}, {e}) | {a}.movedim({d}, {e}) | {a}.unsqueeze({d}) | {a}.squeeze({d}) | {a}.flatten({d})
    {a}.view(-1) | {a}.reshape({a}.shape[::-1]) | {a}.unflatten({d}, ({n}, -1)) | {a}.expand({n}, *{a}.shape)
    {a}.expand_as({b}) | {a}[{at}{i}] | {a}[{at}{i}::{n}] | {a}[{at}:{i}] | {a}[{at}1:] | {a}[{at}None] | {a}[..., -1:]
    {a}.narrow({d}, {i}, 1) | {a}.chunk({n}, {d})[-1] | {a}.split([1, {a}.shape[{d}] - 1], {d})[1]
    {a}.diagonal({n} - 2, {d}, {e}) | {a}.unfold({d}, 2, {n}) | {a}[{at}: {a}.shape[{d}] // 2]
"""
MOVES = """
    {a}.flip({dims}) | {a}.roll({i}, {d}) | torch.cat([{a}, {b}], {d}) | torch.stack([{a}, {b}], {d})
    F.pad({a}, ({n}, {n} - 2), value=1) | {a}.repeat_interleave(2, {d}) | {a}.repeat(2, *[1] * {a}.ndim)
    {a}.index_select({d}, torch.arange({n} + 3) * 5 % {a}.shape[{d}]) | {a}[{at}[{i}, 0, {i}]]
    {a}.index_add({d}, torch.arange({a}.shape[{d}]) // 2, {b}) | {a}.index_fill({d}, torch.tensor([0]), 2)
"""
WRITES = """
    {a}.add_({b}) | {a}.mul_({b}) | {a}.sub_({number}) | {a} *= 2 | {a} += {b} | {a}.neg_() | {a}.zero_() | {a}.fill_(3)
    {a}[{at}{i}] = {number} | {a}[{at}{i}::{n}] *= -1 | {a}[{at}1:] = {a}[{at}:-1].clone() | {a}[{at}{i}] += 1
    {a}.transpose({d}, {e}).add_(1) | {a}.view(-1)[::{n}].zero_() | {a}.detach().add_(1) | {a}.diagonal().mul_(2)
    with torch.no_grad(): {a}.mul_(2) | {a}.index_add_({d}, torch.arange({a}.shape[{d}]) // 2, {b})
    torch.add({a}.detach() * 2, 1, out={a}) | {a}[{at}[{i}]] = {number} | {a}.cumsum_({d})
    {a}.copy_({b} if {a}.is_floating_point() else {b} != {b}) | {a}.data.sub_(1)
"""
JUMPING_WRITES = """
    {a}.relu_() | {a}.clamp_(-1, 1) | {a}.abs_() | {a}.masked_fill_({b} > 0, 1) | {a}[{b} > 0] = 0 | {a} %= 2
"""
ROUNDING_WRITES = "{a}.tanh_() | {a}.sigmoid_() | {a}.div_(3) | {a}.sin_()"

KINDS = (
    Kind(SMOOTH, 6),
    Kind(ROUNDING, 2, rounds=True),
    Kind(STEEP, 2, rounds=True, needs_exact=True),
    Kind(JUMPING, 5, needs_exact=True),
    Kind(TO_INTEGERS, 2, needs_exact=True, needs_finite=True),
    Kind(VIEWS, 7),
    Kind(MOVES, 3),
    Kind(WRITES, 6, writes=True),
    Kind(JUMPING_WRITES, 1, needs_exact=True, writes=True),
    Kind(ROUNDING_WRITES, 1, rounds=True, writes=True),
)


def random_step(random, name, other, shape):
    """A kind, and the Python of one of its steps on the two named values. `shape` is that of the first."""
    (kind,) = random.choices(KINDS, [kind.weight for kind in KINDS])
    template = random.choice([part.strip() for line in kind.templates.strip().splitlines() for part in line.split("|")])
    rank = max(len(shape), 1)
    axis = random.randrange(rank)
    size = max(shape[axis], 1) if shape else 1
    return kind, template.format(
        a=name,
        b=other,
        d=axis - rank * (random.random() < 0.3),
        e=random.randrange(rank),
        dims=random.sample(range(rank), random.randint(1, rank)),
        n=random.randint(1, 3),
        i=random.choice((0, 1, -1, random.randrange(size))),
        at=":, " * axis,
        flag=random.random() < 0.5,
        number=random.choice((2, 3, -1, 0, 1, 0.5, -1.5, True)),
        floating=random.choice(("float32", "float32", "float64", "bfloat16", "float16")),
        signed=random.choice(("int64", "int32", "int16")),
    )
