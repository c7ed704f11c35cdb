"""Finds the devices that a worker was given, and reports their capabilities."""

import os

import torch

from batchrun.core.errors import JobError
from batchrun.runtime.device.memory import available_memory
from batchrun.runtime.kernels import native


def assigned_devices() -> list[torch.device]:
    """Return every GPU that CUDA_VISIBLE_DEVICES lists, or the CPU if it lists none.

    vLLM can split a model among several CPU processes, or ranks. The CPU is then listed once per rank.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        num_ranks = int(os.environ.get("BATCHRUN_CPU_RANKS", 1))
        return [torch.device("cpu")] * num_ranks
    num_gpus = len(visible.split(","))
    if not torch.cuda.is_available() or torch.cuda.device_count() < num_gpus:
        together = " together" if num_gpus > 1 else ""
        raise JobError(f"the GPU {visible} cannot be used{together}; check CUDA_VISIBLE_DEVICES and --devices")
    return [torch.device("cuda", index) for index in range(num_gpus)]


def device_name(device: torch.device) -> str:
    """Return a GPU's product name, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 values in hardware."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return native.has_native_bf16()


def native_precision(devices: list[torch.device]) -> str:
    """Return "bf16" if all the devices support it in hardware. Otherwise it is "fp16" on GPUs, and "fp32" on CPUs."""
    if all(has_native_bf16(device) for device in devices):
        return "bf16"
    return "fp16" if all(device.type == "cuda" for device in devices) else "fp32"


def why_int8_is_slow(device: torch.device) -> str | None:
    """Return why --precision int8-dynamic ("it" in the messages) is slow on this device, or None if it is fast."""
    if device.type != "cpu":
        return "a GPU has no kernel for it"
    if native.has_matrix_units():
        return "it does not use this processor's matrix units (AMX)"
    if not native.has_int8_dots():
        return "this processor has no 512-bit int8 dot products (AVX-512 VNNI)"
    return None


def free_bytes(device: torch.device) -> int:
    """Return the device's free memory. On a GPU, first release the unused memory that PyTorch has cached."""
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    free, _total = torch.cuda.mem_get_info(device)
    return free
