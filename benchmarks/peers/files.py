"""Installs the engines that batchrun is compared with (the "peers"), and converts the model to each one's format.

The installations and the converted models are kept in one folder, and are reused by later runs.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

from batchrun.checkpoints.checkpoint import find_checkpoint
from benchmarks.measure import ROOT
from benchmarks.peers.llama_cpp_build import convert, llama_cpp_programs, quantise
from benchmarks.vllm_environment import vllm_python

OPENVINO = ["openvino-genai==2026.4.*", "optimum-intel==2.4.*", "nncf"]
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}
_UNQUANTISED_GGUF_TYPES = ("F32", "BF16")
_GGUF_TYPES = {"fp32": "F32", "bf16": "BF16", "int8-dynamic": "Q8_0"}
# OpenVINO cannot export weights in bf16, so they are stored in fp16 and it converts them to run in bf16.
_OPENVINO_FORMATS = {"fp32": "fp32", "bf16": "fp16", "int8-dynamic": "int8"}


class PeerFiles(NamedTuple):
    """Holds what is needed to start serve.py for one peer."""

    python: Path  # The interpreter that runs serve.py.
    model: Path  # The model, in a format that the peer can load.
    variables: dict[str, str]  # The environment variables to add.


def prepare(peer: str, model: str, precision: str, folder: Path) -> PeerFiles:
    """Install the peer and convert the model for it, unless `folder` already holds them."""
    if peer == "llama.cpp":
        gguf = Path(model) if model.endswith(".gguf") else gguf_of(model, _GGUF_TYPES[precision], folder)
        server = llama_cpp_programs(folder / peer) / "llama-server"
        return PeerFiles(Path(sys.executable), gguf, {"LLAMA_SERVER": str(server)})
    source = find_checkpoint(model, None).folder
    if peer == "openvino":
        return _prepare_openvino(folder / peer, source, _converted(source, f"{precision}-{peer}", folder), precision)
    if peer == "transformers":
        return PeerFiles(Path(sys.executable), source, {})
    return PeerFiles(vllm_python(folder / "vllm"), source, {})


def gguf_of(model: str, kind: str, folder: Path) -> Path:
    """Return a GGUF file of the model, of a kind such as "BF16" or "Q4_K_M". llama.cpp's own tools make it."""
    source = find_checkpoint(model, None).folder
    gguf = _converted(source, f"{kind}.gguf", folder)
    if gguf.exists():
        return gguf
    unfinished = gguf.with_suffix(".tmp")  # An interrupted conversion must not be mistaken for a finished one.
    if kind in _UNQUANTISED_GGUF_TYPES:
        convert(source, unfinished, kind, folder / "llama.cpp")
    else:
        quantise(gguf_of(model, "BF16", folder), unfinished, kind, folder / "llama.cpp")
    return unfinished.replace(gguf)


def _converted(source: Path, ending: str, folder: Path) -> Path:
    """Return the path for one conversion of the model in the folder `source`."""
    models = folder / "models"
    models.mkdir(parents=True, exist_ok=True)
    return models / f"{source.name}-{ending}"


def _prepare_openvino(environment: Path, source: Path, converted: Path, precision: str) -> PeerFiles:
    python = environment / "bin" / "python"
    ready_marker = environment / "ready"
    if not ready_marker.exists():
        venv.create(environment, with_pip=True)
        subprocess.run([ROOT / "scripts" / "install-torch", python], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *OPENVINO], check=True)
        ready_marker.touch()
    is_exported = (converted / "openvino_detokenizer.xml").exists()
    if not is_exported:
        export = [python.with_name("optimum-cli"), "export", "openvino", "--task", "text-generation-with-past"]
        export += ["--model", source, "--weight-format", _OPENVINO_FORMATS[precision], converted]
        subprocess.run(export, check=True, env=os.environ | NO_TELEMETRY, stdout=sys.__stderr__)
    return PeerFiles(python, converted, NO_TELEMETRY)
