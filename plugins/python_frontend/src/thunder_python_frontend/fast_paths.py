"""The fast paths of PyTorch's transformer layers, traced as the plain operators that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import private

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_ENCODER_FORWARD = torch.nn.TransformerEncoder.forward


class _WouldDropPadding(BaseException):
    """The encoder has decided to pack its batch into a nested tensor."""


def _is_fast_path_enabled(tracing: Tracing) -> Any:
    """Only the encoder's fast path changes results, so only it is told the truth."""
    is_encoder = tracing.site is not None and tracing.site.code is _ENCODER_FORWARD.__code__
    return is_encoder and tracing.outside.ambient(torch.backends.mha.get_fastpath_enabled, (), {})


def _pack(tracing: Tracing, *args: Any, **kwargs: Any) -> None:
    raise _WouldDropPadding


def _encode(tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return tracing.call_python(_ENCODER_FORWARD, args, kwargs)
    except _WouldDropPadding:
        return tracing.call(encode_without_padding, args, kwargs)


def encode_without_padding(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """What the nested tensor amounts to: padding is not attended to, and comes out as zeros."""
    padding = src_key_padding_mask != 0
    for layer in self.layers:
        src = layer(src, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
    src = src.masked_fill(padding[..., None], 0.0)
    return src if self.norm is None else self.norm(src)


def is_left_aligned(src: Any, kept: Any) -> bool:
    return not (kept[:, 1:] > kept[:, :-1]).any()


def models() -> dict[Any, Callable[..., Any]]:
    return {
        torch.backends.mha.get_fastpath_enabled: _is_fast_path_enabled,
        _ENCODER_FORWARD: _encode,
        private.nested_from_mask: _pack,
        private.is_mask_left_aligned: lambda tracing, *args: tracing.call(is_left_aligned, args, {}),
    }
