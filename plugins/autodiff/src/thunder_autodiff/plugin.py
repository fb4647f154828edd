"""Contributes the autodiff transforms and the grad rules."""

from thunder_autodiff.chunking.rewriting import chunk_wide_products
from thunder_autodiff.function_transforms.expansion import close_on_error, function_transforms
from thunder_autodiff.split import autodiff, inner_gradients
from thunder_core import Option, Rule, Transform, hookimpl


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [function_transforms, chunk_wide_products, inner_gradients, autodiff, close_on_error]


@hookimpl
def thunder_grad_rules() -> list[Rule]:
    from thunder_autodiff.rules import RULES  # inference never needs them

    return RULES


@hookimpl
def thunder_options() -> list[Option]:
    return [
        Option("use_rematerialization", "whether backward recomputes what fuses cheaply", bool),
        Option("chunk_logits", "whether a very wide product and its loss run a chunk of rows at a time", bool),
        Option("disable_torch_autograd", "whether to compile only the forward pass", bool, changes_results=True),
    ]
