"""The signatures, in the oldest supported torch, of the CUDA-only functions that batchrun calls.

No test without a GPU runs those calls, so their arguments are checked against these signatures.
To regenerate the JSON file from that version's wheel: python -m tests.support.torch_signatures WHEEL
"""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FILE = Path(__file__).with_name("torch-2.11-signatures.json")
# This maps each function's name to its parameters. It is empty until the file has been generated.
OLDEST = json.loads(FILE.read_text()) if FILE.exists() else {}
# We also call methods on CUDA objects, as in `graph.replay()`. The source text does not show an object's class, so this
# maps each variable that holds one to its class.
_CLASS_BY_VARIABLE = {"self._arrived": "Event", "graph": "CUDAGraph"}


class CudaCall(NamedTuple):
    name: str  # The name is relative to torch.cuda, as in "Event.record".
    num_positional: int
    keywords: list[str]


def cuda_calls():
    """Yield each call into torch.cuda in the source and the benchmarks."""
    paths = [*(ROOT / "batchrun").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    for path in sorted(paths):
        source = path.read_text()
        if "torch.cuda" in source:
            yield from _cuda_calls_in(source)


def _cuda_calls_in(source):
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Call):
            continue
        owner, _, name = ast.unparse(node.func).rpartition(".")
        if owner in _CLASS_BY_VARIABLE:
            name = f"{_CLASS_BY_VARIABLE[owner]}.{name}"
        elif owner != "torch.cuda":
            continue
        yield CudaCall(name, len(node.args), [keyword.arg for keyword in node.keywords])


def _parameters(function, is_method):
    """Return a function's parameters as source text, without `self`, and with None for every default."""
    names = [argument.arg for argument in function.args.args]
    num_required = len(names) - len(function.args.defaults)
    parameters = names[:num_required] + [f"{name}=None" for name in names[num_required:]]
    if is_method:
        parameters = parameters[1:]
    if function.args.kwonlyargs:
        parameters.append("*")
        parameters += [f"{argument.arg}=None" for argument in function.args.kwonlyargs]
    return ", ".join(parameters)


def _signatures_in(source):
    """Yield the name and the parameters of each function and method of a module."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, _parameters(node, is_method=False)
        elif isinstance(node, ast.ClassDef):
            methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
            for method in methods:
                is_constructor = method.name in ("__init__", "__new__")
                name = node.name if is_constructor else f"{node.name}.{method.name}"
                yield name, _parameters(method, is_method=True)


def _read_wheel(wheel):
    """Return the signatures of the calls that we make, and the schema of the flash attention operator."""
    all_signatures = {}
    for module in ("__init__", "graphs", "memory", "streams"):
        all_signatures.update(_signatures_in(wheel.read(f"torch/cuda/{module}.py")))
    signatures = {call.name: all_signatures[call.name] for call in cuda_calls()}
    operators = wheel.read("torchgen/packaged/ATen/native/native_functions.yaml").decode()
    flash_schema = re.search(r"func: (_flash_attention_forward\(.*)", operators)[1]
    signatures["aten::_flash_attention_forward"] = f"aten::{flash_schema}"
    return signatures


if __name__ == "__main__":
    signatures = _read_wheel(zipfile.ZipFile(sys.argv[1]))
    FILE.write_text(json.dumps(signatures, indent=1, sort_keys=True) + "\n")
