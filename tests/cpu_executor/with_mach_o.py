"""Runs the self-test on Linux with code that is built for macOS, and prints the functions that it needs.

Apple's calling conventions differ from Linux's in nothing that kernels use. Its symbols start with an underscore.
"""

import ctypes
import dataclasses
import re

import torch

from thunder_cpu import processor, self_test
from thunder_cpu.llvm import linking

MACH_O = bytes.fromhex("cffaedfe")
TRIPLE = "x86_64-apple-darwin23.0.0" if processor.host().is_x86 else "arm64-apple-darwin23.0.0"

process, needed = ctypes.CDLL(None), set()
machine_code, link = linking.machine_code, linking.link


def link_mach_o(objects, exports, imports):
    assert all(code.startswith(MACH_O) for code in objects)
    names = {name.decode() for code in objects for name in re.findall(rb"(?<=\0)_(\w+)(?=\0)", code)}
    found = {name: ctypes.cast(process[name], ctypes.c_void_p).value for name in names if hasattr(process, name)}
    found |= imports
    needed.update(found)
    library = link(objects, [f"_{name}" for name in exports], {f"_{name}": found[name] for name in found})
    return {name: library[f"_{name}"] for name in exports} | {"owner": library}


linking.machine_code = lambda source, host: machine_code(source, dataclasses.replace(host, triple=TRIPLE))
linking.link = link_mach_o
torch.set_num_threads(2)
self_test.run()
print(*sorted(needed))
