"""Contributes the collectives, their grad rules, and the transforms that place them.

Some builds of PyTorch have no `torch.distributed`, so nothing that needs it is imported before that is known.
"""

import torch.distributed as dist

from thunder_core import GradRule, Language, Transform, hookimpl


@hookimpl
def thunder_languages() -> list[Language]:
    if not dist.is_available():
        return []
    from thunder_distributed.language import language

    return [language]


@hookimpl
def thunder_grad_rules() -> list[GradRule]:
    if not dist.is_available():
        return []
    from thunder_distributed.grad_rules import RULES

    return RULES


@hookimpl
def thunder_transforms() -> list[Transform]:
    if not dist.is_available():
        return []
    from thunder_distributed.collectives import futures
    from thunder_distributed.data_parallel import bucketing, tracking

    return [*tracking.TRANSFORMS, bucketing.bucket_collectives, *futures.TRANSFORMS]
