"""The parameters that the oldest supported torch gives the CUDA-only calls that we make.

To read them from its wheel: python -m tests.support.torch_signatures WHEEL
"""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILE = Path(__file__).with_name("torch-2.11-signatures.json")
OLDEST = json.loads(FILE.read_text()) if FILE.exists() else {}
# Methods of what those calls return, by the name of the variable that holds it.
_RECEIVERS = {"self._arrived": "Event", "graph": "CUDAGraph"}


def cuda_calls():
    """For each call into torch.cuda: its name there, its number of positional arguments, and its keywords."""
    for path in sorted([*(ROOT / "batchrun").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]):
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if "torch.cuda" in source else ():
            if isinstance(node, ast.Call):
                owner, _, name = ast.unparse(node.func).rpartition(".")
                if owner == "torch.cuda" or owner in _RECEIVERS:
                    name = name if owner == "torch.cuda" else f"{_RECEIVERS[owner]}.{name}"
                    yield name, len(node.args), [each.arg for each in node.keywords]


def _parameters(function, is_method):
    arguments = function.args
    names = [each.arg for each in arguments.args]
    required = len(names) - len(arguments.defaults)
    written = [name + "=None" * (index >= required) for index, name in enumerate(names)][is_method:]
    return ", ".join(
        written + ["*"] * bool(arguments.kwonlyargs) + [f"{each.arg}=None" for each in arguments.kwonlyargs]
    )


def _read(wheel):
    found = {}
    for module in ("__init__", "graphs", "memory", "streams"):
        for node in ast.parse(wheel.read(f"torch/cuda/{module}.py")).body:
            if isinstance(node, ast.FunctionDef):
                found[node.name] = _parameters(node, False)
            for method in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(method, ast.FunctionDef):
                    name = node.name if method.name in ("__init__", "__new__") else f"{node.name}.{method.name}"
                    found[name] = _parameters(method, True)
    operators = wheel.read("torchgen/packaged/ATen/native/native_functions.yaml").decode()
    flash = re.search(r"func: (_flash_attention_forward\(.*)", operators)[1]
    return {name: found[name] for name, _, _ in cuda_calls()} | {"aten::_flash_attention_forward": f"aten::{flash}"}


if __name__ == "__main__":
    FILE.write_text(json.dumps(_read(zipfile.ZipFile(sys.argv[1])), indent=1, sort_keys=True) + "\n")
