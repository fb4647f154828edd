"""An operator executor with a gradient of its own: softplus, whose backward needs only the result."""

import torch

from thunder_core import Decline, Executor, OperatorExecutor, TensorProxy, get_grad, hookimpl, put_grad

SOFTPLUS = "torch.nn.functional.softplus"


def run_softplus(input: torch.Tensor) -> torch.Tensor:
    return torch.logaddexp(input, input.new_zeros(()))


def check_softplus(input: TensorProxy, *options: float, **keywords: float) -> bool | Decline:
    return Decline("it knows only the default beta and threshold") if options or keywords else True


@hookimpl
def thunder_executors() -> list[Executor]:
    executor = OperatorExecutor("softplus", version="1.0")
    softplus = executor.register_operator("stable_softplus", like=SOFTPLUS, fn=run_softplus)

    def softplus_grad(input: TensorProxy) -> TensorProxy:
        out = softplus(input)
        put_grad(input, get_grad(out) * -torch.expm1(-out))  # sigmoid(x) = 1 - exp(-softplus(x))
        return out

    executor.register_implementation(SOFTPLUS, softplus, checker=check_softplus, grad_transform=softplus_grad)
    return [executor]
