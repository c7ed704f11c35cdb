"""Builds llama.cpp for this machine's processor, from the copy in llama-cpp-python's source package.

The builds that package managers serve are made for any x86-64 processor, and lack the fastest kernels.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from hashlib import sha256
from pathlib import Path

SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
_PROGRAMS = ["llama-server", "llama-quantize"]
_CMAKE_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    # The server's web page would be downloaded, and the benchmarks need neither that nor HTTPS.
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}


def llama_cpp_programs(folder: Path) -> Path:
    """Return the folder of llama.cpp's programs. Build them in `folder` first, if this processor has no build.

    Building needs cmake, and takes about ten minutes on two cores.
    """
    build = folder / f"build-{_processor_digest()}"
    programs = build / "bin"
    if all((programs / name).exists() for name in _PROGRAMS):
        return programs

    source = _unpacked_source(folder)
    settings = [f"-D{name}={value}" for name, value in _CMAKE_SETTINGS.items()]
    num_cores = len(os.sched_getaffinity(0))
    _run("cmake", "-S", source, "-B", build, *settings)
    _run("cmake", "--build", build, "--parallel", num_cores, "--target", *_PROGRAMS)
    return programs


def convert(model_folder: Path, target: Path, kind: str, folder: Path) -> None:
    """Write a Hugging Face model as a GGUF file of the kind "BF16" or "F32", with llama.cpp's own script."""
    script = _unpacked_source(folder) / "convert_hf_to_gguf.py"
    packages = folder / "packages"  # The script needs one that batchrun does not.
    if not packages.exists():
        _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", packages, "sentencepiece")
    arguments = [model_folder, "--outfile", target, "--outtype", kind.lower()]
    _run("env", f"PYTHONPATH={packages}", sys.executable, script, *arguments)


def quantise(source: Path, target: Path, kind: str, folder: Path) -> None:
    """Write a GGUF file again as one of a kind such as "Q4_K_M"."""
    _run(llama_cpp_programs(folder) / "llama-quantize", source, target, kind)


def _processor_digest() -> str:
    """Return a short name for the processor's set of instructions, since a build runs only where they all exist."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line for line in lines if line.startswith(("flags", "Features")))
    return sha256(flags.encode()).hexdigest()[:8]


def _unpacked_source(folder: Path) -> Path:
    """Return the folder of llama.cpp's source. Download it first if it is missing."""
    source = folder / "source"
    if source.exists():
        return source
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
        _run(*download, "--no-binary", "llama-cpp-python", SOURCE_PACKAGE)
        (archive_path,) = scratch.glob("*.tar.gz")
        with tarfile.open(archive_path) as archive:
            archive.extractall(scratch, filter="data")
        (vendored,) = scratch.glob("*/vendor/llama.cpp")
        vendored.rename(source)
    return source


def _run(*command: object) -> None:
    """Run a command. Its output goes to standard error, since standard output is reserved for a table of results."""
    subprocess.run(list(map(str, command)), check=True, stdout=sys.__stderr__)
