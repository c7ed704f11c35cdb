"""Counts the instructions in the inner loop of a compiled Triton kernel, from NVIDIA's disassembly ("SASS")."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
_BRANCH_TARGET = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
_TENSOR_CORE = re.compile(r"\bHG?MMA\b")


def _cuobjdump(cubin, flag):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, flag, file.name], text=True, env={"NVDISASM_PATH": str(tool.parent)})


def spilled_bytes(cubin):
    """Return the size of a thread's stack, which is where registers that do not fit go."""
    return int(re.search(r"STACK:(\d+)", _cuobjdump(cubin, "-res-usage"))[1])


def inner_loop_instructions(cubin):
    """Return the length of the shortest loop that uses the tensor cores, or None if no loop does."""
    instructions = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(_cuobjdump(cubin, "-sass"))]
    lengths = []
    for end, text in instructions:
        branch = _BRANCH_TARGET.search(text)
        if not branch:
            continue
        start = int(branch[1], 16)
        body = [text for address, text in instructions if start <= address <= end]  # A forward branch has none.
        if any(map(_TENSOR_CORE.search, body)):
            lengths.append(len(body))
    return min(lengths, default=None)
