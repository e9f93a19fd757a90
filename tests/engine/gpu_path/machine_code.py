"""Reads a compiled kernel's machine code (SASS) for what would make it slow on a card."""

import math
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from triton import knobs

# Older cards have no asynchronous copies, and newer ones have other instructions.
READABLE = 80, 89, 90

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(.*?) ?;")
_JUMP = re.compile(r"BRA.*0x([0-9a-f]+)")
_TENSOR_CORE = re.compile(r"[A-Z]+MMA\b")
# In machine code, one product of several that lacks them looks like any other arithmetic.
_PLAIN_DOT = re.compile(r"= tt\.dot .* -> tensor<[^>]*#blocked")
_SPILL = re.compile(r"(STL|LDL)\b")
# The first waits for its data, and the second has it copied to shared memory in the background.
_LOAD, _ASYNC_COPY = re.compile(r"LDG\b"), re.compile(r"LDGSTS\b")
_WIDTH = re.compile(r"\.[US]?(8|16|64|128)\b")


@cache
def flaws(kernel):
    """None for a kernel that multiplies no matrices, or whose card is not among `READABLE`.

    Where a kernel multiplies in loops, only those count. The rest of it runs far less often.
    """
    if "tt.dot" not in kernel.asm["ttir"] or kernel.metadata.target.arch not in READABLE:
        return None
    code = _disassemble(kernel.asm["cubin"])
    found = []
    if _PLAIN_DOT.search(kernel.asm["ttgir"]) or not any(map(_TENSOR_CORE.match, code.values())):
        found.append("multiplies without tensor cores")
    loops = list(_loops_that_multiply(code))
    for part in loops or [code.values()]:
        if spilled := _bytes_moved(_SPILL, part):
            found.append(f"spills registers, which moves {spilled} bytes")
    for loop in loops:
        awaited, prefetched = _bytes_moved(_LOAD, loop), _bytes_moved(_ASYNC_COPY, loop)
        if awaited > prefetched:
            found.append(f"prefetches {prefetched} of {awaited + prefetched} bytes")
    return found


def _disassemble(cubin):
    """Each instruction by its address."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        tool = Path(knobs.nvidia.cuobjdump.path)
        text = subprocess.check_output(
            [tool, "-sass", file.name],
            env={"PATH": tool.parent},
            stderr=subprocess.STDOUT,
            text=True,
        )
    return {int(address, 16): rest for address, rest in _INSTRUCTION.findall(text)}


def _loops_that_multiply(code):
    """The instructions of each innermost one. A loop ends in a jump backwards."""
    products = [at for at, one in code.items() if _TENSOR_CORE.match(one)]
    jumps = [(int(jump[1], 16), at) for at, one in code.items() if (jump := _JUMP.match(one))]
    # Detours for threads that have diverged come last, and their jumps back make no loops.
    detours = [target for target, at in jumps if code[at].startswith("BRA.DIV")]
    jumps = [(target, at) for target, at in jumps if at < min(detours, default=math.inf)]
    loops = [(start, end) for start, end in jumps if any(start <= at < end for at in products)]
    for start, end in loops:
        if sum(start <= first and last <= end for first, last in loops) == 1:
            yield [one for at, one in code.items() if start <= at <= end]


def _bytes_moved(kind, instructions):
    """By one thread. An instruction that names no width moves 32 bits."""
    widths = (_WIDTH.search(one.split()[0]) for one in instructions if kind.match(one))
    return sum(int(width[1]) if width else 32 for width in widths) // 8
