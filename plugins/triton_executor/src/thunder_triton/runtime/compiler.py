"""Builds a kernel's source to a binary with Triton's compiler. It needs no device."""

from __future__ import annotations

import json
import linecache
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_core import KernelSpec
from thunder_core.locks import ForkSafeLock

_TYPES = {torch.bool: "i1", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32"}
_TYPES |= {
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}

# A value that backward computes again must have the same bits, or it would not be equal to the maximum that was saved.
# So products are rounded before they are added. And libdevice is not to take subnormal numbers for zero.
_AS_IN_EAGER = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

_parsing = ForkSafeLock()


class Binary(NamedTuple):
    """A cubin, and what it takes to launch the function in it."""

    name: str
    threads: int
    shared_bytes: int
    parameters: str  # a code of `struct` for each of ours
    scratch_pointers: int  # which Triton adds after those, and which are null
    cubin: bytes

    def to_bytes(self) -> bytes:
        """Serialize it for the cache on disk."""
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        """The inverse of `to_bytes`."""
        header, _, cubin = data.partition(b"\n")
        return cls._make([*json.loads(header), cubin])


def version() -> str:
    """The version of the installed Triton."""
    import triton

    return str(triton.__version__)


def pointer_to(dtype: torch.dtype) -> str:
    """Triton's name for the type of a pointer to this dtype."""
    return f"*{_TYPES[dtype]}"


def define(kernel: KernelSpec) -> Any:
    """The kernel's `triton.jit` function."""
    name = kernel.options["name"]
    source = kernel.source
    filename = f"<thunder {name}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # Triton reads it
    namespace: dict[str, Any] = {"__name__": "thunder_triton.generated"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _one_at_a_time(step: Callable[..., Any]) -> Callable[..., Any]:
    """Put a step that calls `ast.parse` under a lock: it may fail in two threads at once (CPython's issue 106905)."""

    def locked(*args: Any, **kwargs: Any) -> Any:
        with _parsing.held:
            return step(*args, **kwargs)

    return locked


def compile_kernel(kernel: KernelSpec) -> Any:
    """Triton's `CompiledKernel`, which has each stage in `asm`."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = define(kernel)
    given = kernel.options
    aligned = {(position,): [["tt.divisibility", 16]] for position in given["aligned"]}
    source = triton.compiler.ASTSource(function, dict(zip(function.arg_names, given["types"])), attrs=aligned)
    source.hash, source.make_ir = _one_at_a_time(source.hash), _one_at_a_time(source.make_ir)
    # Triton drops assertions unless it debugs, and would then also assert that no integer overflows.
    options = {"num_warps": given["warps"], "debug": given["checks_indices"], "sanitize_overflow": False}
    options |= {"maxnreg": given["registers"]}
    return triton.compile(source, GPUTarget("cuda", given["capability"], 32), options | _AS_IN_EAGER)


def build(kernel: KernelSpec) -> Binary:
    """Compile a kernel to a cubin."""
    compiled = compile_kernel(kernel)
    types = kernel.options["types"]
    metadata = compiled.metadata
    declaration = compiled.asm["ptx"].partition(f".entry {metadata.name}(")[2].partition(")")[0]
    widths = re.findall(r"\.param \.[a-z](\d+)", declaration)
    needs_scratch = getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0)
    if set(widths) != {"64"} or len(widths) < len(types) or needs_scratch:
        raise RuntimeError(f"Triton {version()} passes parameters in a way that thunder-triton does not know")
    codes = "".join({"fp64": "d", "i64": "q"}.get(kind, "Q") for kind in types)
    threads = 32 * metadata.num_warps
    scratch_pointers = len(widths) - len(types)
    return Binary(metadata.name, threads, metadata.shared, codes, scratch_pointers, compiled.asm["cubin"])
