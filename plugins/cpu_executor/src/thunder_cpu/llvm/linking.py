"""Turns LLVM IR into machine code in this process."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

import llvmlite.binding as llvm
import torch

from thunder_core import KernelSpec
from thunder_cpu.processor import Processor, host

_OMP_PAUSE_SOFT = 1  # it keeps settings, such as the number of threads

_library_numbers = itertools.count()  # the linker never frees a name
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def machine_code(source: str, processor: Processor) -> bytes:
    """Compile LLVM IR to an object file."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.verify()  # code generation would abort the process on invalid IR
        machine = _machine(processor)
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        return machine.emit_object(module)


def spec_for(source: str) -> KernelSpec:
    """Make the spec of a kernel that is to be built for this machine."""
    return KernelSpec(source, {"llvm": llvm.llvm_version_info, "processor": dataclasses.asdict(host())})


def build(kernel: KernelSpec) -> bytes:
    """Compile a kernel's spec to an object file."""
    return machine_code(kernel.source, Processor(**kernel.options["processor"]))


def link(objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]) -> llvm.orcjit.ResourceTracker:
    """Load object files into this process. The result maps names to addresses, and owns the code."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with _lock:
        return builder.link(_linker(), f"thunder{next(_library_numbers)}")


@functools.cache
def torch_function(name: str) -> int | None:
    """The address of a C function in PyTorch's CPU library."""
    function = getattr(_torch_library(), name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def _release_threads() -> None:
    """Stop OpenMP's threads before a fork: GNU OpenMP hangs in a child that inherits them."""
    if (pause := getattr(_torch_library(), "omp_pause_resource_all", None)) is not None:
        pause(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_release_threads)


@functools.cache
def _torch_library() -> ctypes.CDLL:
    (path,) = Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")
    return ctypes.CDLL(str(path))


@functools.cache
def _machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(processor.triple)
    return architecture.create_target_machine(processor.cpu, processor.features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> llvm.orcjit.LLJIT:
    _machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)
