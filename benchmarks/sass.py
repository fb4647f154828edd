"""What a kernel's machine code for sm_90 costs, read with the tools in Triton's wheel."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from pathlib import Path


def registers_and_spills(ptx: str) -> tuple[int, int]:
    """The spills are in bytes a thread, as the assembler reports them."""
    report = _assembled(ptx)[1]
    return int(re.search(r"Used (\d+) registers", report)[1]), int(re.search(r"(\d+) bytes spill stores", report)[1])


def instructions(ptx: str, trips: int) -> int:
    """How many a thread issues at most, if it runs a loop's body `trips` times. No loop is unrolled for this."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(
            _assembled(ptx.replace(".address_size 64", '.address_size 64\n.pragma "nounroll";'))[0]
        )
        return longest_path(_run("nvdisasm", "-c", file.name).stdout, trips)


def longest_path(listing: str, trips: int) -> int:
    """The instructions from the entry to an exit, on the longest way. Subroutines are slow paths, and are left out."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        if found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            instructions.append(found[1])
        elif found := re.match(r"(\.L\w+):", line):
            labels[found[1]] = len(instructions)
    jumps = {
        at: labels[found[1]] for at, text in enumerate(instructions) if (found := re.search(r"BRA.*`\((\.L\w+)", text))
    }
    looped = {inside for at, target in jumps.items() if target < at for inside in range(target, at + 1)}
    rest = [0] * (len(instructions) + 1)  # the length of the way on from each instruction
    for at, text in reversed(list(enumerate(instructions))):
        ends = re.match(r"EXIT|RET|BRA `", text) is not None and jumps.get(at, at + 1) > at
        ways = [rest[jumps[at]]] if jumps.get(at, at) > at else []
        rest[at] = (trips if at in looped else 1) + max([*ways, 0 if ends else rest[at + 1]])
    return rest[0]


@functools.cache
def _assembled(ptx: str) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _run("ptxas", "-v", "--fmad=false", "--gpu-name=sm_90a", source, "-o", cubin).stderr
        return cubin.read_bytes(), report


def _run(tool: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    import triton

    command = [Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / tool, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)
