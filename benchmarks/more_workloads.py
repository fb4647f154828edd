"""Programs unlike those in `workloads.py`, with odd sizes and other layouts, to keep the schedules general."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Workload = tuple[Callable[..., Any], tuple[Any, ...]]


def leaf(*shape: int) -> torch.Tensor:
    return torch.randn(shape, requires_grad=True)


def kernel_heat_stencil_fp64() -> Workload:
    def program(u):
        for _ in range(2):
            p = F.pad(u, (1, 1, 1, 1))
            u = u + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)
        return u

    return program, (torch.randn(1001, 997, dtype=torch.float64),)


def kernel_wave_stencil_periodic() -> Workload:
    def program(u, before):
        neighbours = sum(u.roll(shift, dim) for shift in (1, -1) for dim in range(3))
        return 2 * u - before + 0.1 * (neighbours - 6 * u)

    return program, (torch.randn(101, 102, 103, dtype=torch.float64), torch.randn(101, 102, 103, dtype=torch.float64))


def kernel_image_normalize() -> Workload:
    def program(images, mean, deviation):
        return ((images.permute(0, 3, 1, 2).float() / 255 - mean) / deviation).contiguous()

    images = torch.randint(256, (16, 224, 224, 3), dtype=torch.uint8)
    return program, (images, torch.rand(3, 1, 1), torch.rand(3, 1, 1) + 0.5)


def kernel_image_saturate() -> Workload:
    def program(images, weights):
        x = images.float()
        gray = (x * weights).sum(-1, keepdim=True)
        return (gray + 1.5 * (x - gray)).clamp(0, 255).to(torch.uint8)

    return program, (torch.randint(256, (1080, 1920, 3), dtype=torch.uint8), torch.tensor([0.25, 0.625, 0.125]))


def kernel_pairwise_forces() -> Workload:
    def program(position, mass):
        offset = position[None] - position[:, None]
        inverse = torch.rsqrt(offset.square().sum(-1, keepdim=True) + 0.01)
        return (mass[None, :, None] * offset * inverse**3).sum(1)

    return program, (torch.randn(1501, 3), torch.rand(1501))


def kernel_nearest_centre() -> Workload:
    return lambda x, c: (x[:, None] - c).square().sum(-1).amin(1), (torch.randn(5000, 24), torch.randn(50, 24))


def kernel_focal_loss_train() -> Workload:
    def program(logits, target):
        p = logits.sigmoid()
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return (entropy * (1 - (p * target + (1 - p) * (1 - target))) ** 2).mean()

    return program, (leaf(20001, 81), torch.rand(20001, 81).round())


def kernel_distillation_train() -> Workload:
    def program(student, teacher):
        return F.kl_div((student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")

    return program, (leaf(333, 5003), torch.randn(333, 5003))


def kernel_pixel_cross_entropy_train() -> Workload:
    return lambda x, y: F.cross_entropy(x, y), (leaf(4, 21, 129, 129), torch.randint(21, (4, 129, 129)))


def kernel_batch_norm_train() -> Workload:
    return nn.Sequential(nn.BatchNorm2d(64), nn.ReLU()), (leaf(32, 64, 28, 28),)


def kernel_group_norm_channels_last() -> Workload:
    x = torch.randn(4, 128, 63, 63).contiguous(memory_format=torch.channels_last)
    return nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU()).requires_grad_(False), (x,)


def kernel_symmetrize() -> Workload:
    return lambda x: (x + x.T) / 2, (torch.randn(1531, 1531),)


def kernel_sinusoid_features() -> Workload:
    def program(x, frequency):
        angle = x[..., None] * frequency
        return torch.cat([angle.sin(), angle.cos()], -1).flatten(1)

    return program, (torch.randn(30000, 3), 2.0 ** torch.arange(10))


def kernel_mean_pool_embedding() -> Workload:
    def program(table, tokens, mask):
        pooled = (F.embedding(tokens, table) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return F.normalize(pooled, dim=-1)

    return program, (torch.randn(20000, 300), torch.randint(20000, (200, 47)), torch.rand(200, 47))


class Field(nn.Module):
    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x), self.field)


def model_vit_image() -> Workload:
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(
        hidden_size=192, intermediate_size=768, num_hidden_layers=6, num_attention_heads=3, image_size=112
    )
    return Field(ViTModel(config).eval().requires_grad_(False), "last_hidden_state"), (torch.randn(1, 3, 112, 112),)


def model_gpt2_prompt() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_embd=384, n_head=6, n_layer=4, vocab_size=5003, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return Field(GPT2LMHeadModel(config).eval().requires_grad_(False), "logits"), (torch.randint(5003, (1, 37)),)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        halves = [(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)) for _ in range(2)]
        self.body = nn.Sequential(*halves[0], nn.ReLU(), *halves[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + self.body(x)).relu()


def resnet() -> nn.Module:
    stem = [nn.Conv2d(3, 16, 3, padding=1), Residual(16), nn.MaxPool2d(2), nn.Conv2d(16, 32, 1), Residual(32)]
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def model_resnet_train() -> Workload:
    return resnet(), (torch.randn(16, 3, 32, 32),)


def model_resnet_images() -> Workload:
    return resnet().eval().requires_grad_(False), (torch.randn(4, 3, 64, 64),)
