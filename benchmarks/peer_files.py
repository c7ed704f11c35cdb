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
from benchmarks.quantise import to_gguf
from benchmarks.vllm_environment import vllm_python

LLAMA_CPP = "llama.cpp=9222=cpu*"  # This is a conda package specification: name=version=build.
OPENVINO = ["openvino-genai==2026.4.*", "optimum-intel==2.4.*", "nncf"]
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}
_GGUF_TYPES = {"fp32": "F32", "bf16": "BF16", "int8-dynamic": "Q8_0"}
# OpenVINO cannot export weights in bf16, so they are stored in fp16 and it converts them to run in bf16.
_OPENVINO_FORMATS = {"fp32": "fp32", "bf16": "fp16", "int8-dynamic": "int8"}


class PeerFiles(NamedTuple):
    """Holds what is needed to start peers.py for one peer."""

    python: Path  # The interpreter that runs peers.py.
    model: Path  # The model, in a format that the peer can load.
    variables: dict[str, str]  # The environment variables to add.


def prepare(peer: str, model: str, precision: str, folder: Path) -> PeerFiles:
    """Install the peer and convert the model for it, unless `folder` already holds them."""
    source = find_checkpoint(model, None).folder
    converted = folder / "models" / f"{source.name}-{precision}-{peer}"
    converted.parent.mkdir(parents=True, exist_ok=True)
    if peer == "llama.cpp":
        return _prepare_llama_cpp(folder / peer, source, converted, precision)
    if peer == "openvino":
        return _prepare_openvino(folder / peer, source, converted, precision)
    if peer == "transformers":
        return PeerFiles(Path(sys.executable), source, {})
    return PeerFiles(vllm_python(folder / "vllm"), source, {})


def _prepare_llama_cpp(environment: Path, source: Path, converted: Path, precision: str) -> PeerFiles:
    server = environment / "bin" / "llama-server"
    if not server.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", environment, "-c", "conda-forge", LLAMA_CPP], check=True)
    if not converted.exists():
        # Write to a temporary name, so that an interrupted conversion is not mistaken for a finished one.
        # "smollm" is llama.cpp's name for the pre-tokenizer of the default model.
        unfinished = to_gguf(source, converted.with_suffix(".tmp"), kind=_GGUF_TYPES[precision], split="smollm")
        unfinished.replace(converted)
    return PeerFiles(Path(sys.executable), converted, {"LLAMA_SERVER": str(server)})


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
