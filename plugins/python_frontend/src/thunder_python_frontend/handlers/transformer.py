"""Handlers that trace the fast paths of PyTorch's transformer layers as the plain operators that they stand for."""

from __future__ import annotations

from typing import Any

import torch

from thunder_python_frontend import private
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import functions
from thunder_python_frontend.state.tracing import TracingState

_ENCODER_FORWARD = torch.nn.TransformerEncoder.forward


class _WouldDropPadding(BaseException):
    """The encoder has decided to pack its batch into a nested tensor."""


def _is_fast_path_enabled(state: TracingState) -> Any:
    """Say no to every layer but the encoder, whose fast path alone changes results."""
    is_encoder = state.cursor.site is not None and state.cursor.site.code is _ENCODER_FORWARD.__code__
    return is_encoder and state.externals.guarded_call(torch.backends.mha.get_fastpath_enabled, (), {})


def _pack(state: TracingState, *args: Any, **kwargs: Any) -> None:
    raise _WouldDropPadding


def _encode(state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return functions.call_python(state, _ENCODER_FORWARD, args, kwargs)
    except _WouldDropPadding:
        return state.call(encode_without_padding, args, kwargs)


def encode_without_padding(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """Compute what the encoder's nested tensor does: padding is not attended to, and comes out as zeros."""
    padding = src_key_padding_mask != 0
    for layer in self.layers:
        src = layer(src, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
    src = src.masked_fill(padding[..., None], 0.0)
    return src if self.norm is None else self.norm(src)


def is_left_aligned(src: Any, kept: Any) -> bool:
    """Whether each row of the mask has all its padding at the end."""
    return not (kept[:, 1:] > kept[:, :-1]).any()


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {
        torch.backends.mha.get_fastpath_enabled: _is_fast_path_enabled,
        _ENCODER_FORWARD: _encode,
        private.nested_from_mask: _pack,
        private.is_mask_left_aligned: lambda state, *args: state.call(is_left_aligned, args, {}),
    }
