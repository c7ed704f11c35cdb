"""Gets each peer what it runs on: its programs, and the model in its own format. All is kept in one folder."""

import os
import subprocess
import sys
import venv
from pathlib import Path

from batchrun.checkpoints.checkpoint import find_checkpoint
from benchmarks.measure import ROOT
from benchmarks.quantise import to_gguf
from benchmarks.vllm_environment import vllm_python

LLAMA_CPP = "llama.cpp=9222=cpu*"
OPENVINO = ["openvino-genai==2026.4.*", "optimum-intel==2.4.*", "nncf"]
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}
_GGUF_KINDS = {"fp32": "F32", "bf16": "BF16", "int8-dynamic": "Q8_0"}
_OPENVINO_FORMATS = {"fp32": "fp32", "bf16": "fp16", "int8-dynamic": "int8"}  # It has no files in bf16, and converts.


def prepared(peer: str, model: str, precision: str, folder: Path) -> tuple[Path, str, dict[str, str]]:
    """The Python that runs peers.py, the model to give it, and more variables."""
    source = find_checkpoint(model, None).folder
    converted = folder / "models" / f"{source.name}-{precision}-{peer}"
    converted.parent.mkdir(parents=True, exist_ok=True)
    if peer == "llama.cpp":
        if not (server := folder / peer / "bin" / "llama-server").exists():
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", folder / peer, "-c", "conda-forge", LLAMA_CPP], check=True
            )
        if not converted.exists():
            to_gguf(source, converted.with_suffix(".tmp"), _GGUF_KINDS[precision], "smollm").replace(converted)
        return Path(sys.executable), str(converted), {"LLAMA_SERVER": str(server)}
    if peer == "openvino":
        python = _openvino_python(folder / peer)
        if not (converted / "openvino_detokenizer.xml").exists():
            export = [python.with_name("optimum-cli"), "export", "openvino", "--task", "text-generation-with-past"]
            export += ["--model", source, "--weight-format", _OPENVINO_FORMATS[precision], converted]
            subprocess.run(export, check=True, env=os.environ | NO_TELEMETRY, stdout=2)
        return python, str(converted), NO_TELEMETRY
    return Path(sys.executable) if peer == "transformers" else vllm_python(folder / "vllm"), str(source), {}


def _openvino_python(folder: Path) -> Path:
    python, marker = folder / "bin" / "python", folder / "ready"
    if not marker.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([ROOT / "scripts" / "install-torch", python], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *OPENVINO], check=True)
        marker.touch()
    return python
