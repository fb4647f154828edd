"""Takes the place of eager's choice of an attention kernel on a GPU, for programs that are traced on the CPU.

It has the main rules of PyTorch's `sdp_utils.cpp`. It tests what Thunder does with a choice, and nothing of PyTorch.
"""

import contextlib
from unittest import mock

from thunder_torch_ops.attention.choice import Choice, Kernel, Switches

CUDNN_VERSION = 91900
HAS_FLASH = True


def _choice(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    sizes = {query.shape[-1], value.shape[-1]}
    is_fusible = query.ndim == 4 and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    is_half = is_fusible and query.itemsize == 2
    is_square = query.shape[-2] == key.shape[-2]
    is_aligned = all(size * query.itemsize % 16 == 0 for size in sizes)
    accepts = {
        Kernel.MATH: True,
        Kernel.FLASH: HAS_FLASH and is_half and attn_mask is None and len(sizes) == 1 and (is_square or not is_causal),
        Kernel.EFFICIENT: is_fusible and query.itemsize <= 4 and is_aligned and query.shape[1] == key.shape[1],
        Kernel.CUDNN: is_half and is_aligned and max(sizes) <= 256,
    }
    switches = Switches.current()
    usable = [Kernel(kernel) for kernel in switches.order if kernel in switches.enabled and accepts.get(kernel)]
    return Choice(switches, usable[0], Kernel.CUDNN in usable)


@contextlib.contextmanager
def choosing_kernels():
    with (
        mock.patch("thunder_python_frontend.recording.attention.eager_choice", _choice),
        mock.patch("torch.backends.cuda.is_flash_attention_available", lambda: HAS_FLASH),
        mock.patch("torch.backends.cudnn.version", lambda: CUDNN_VERSION),
    ):
        yield


def preferring_cudnn():
    """The order that PyTorch sets by itself on sm_90 and sm_100."""
    kernels = Kernel.CUDNN, Kernel.FLASH, Kernel.EFFICIENT, Kernel.MATH, Kernel.OVERRIDEABLE
    return Switches(Switches.current().enabled, bytes(kernels)).applied()
