"""The devices of this process."""

import os

import torch

from batchrun.core.errors import JobError
from batchrun.runtime.device.memory import available_memory
from batchrun.runtime.kernels import native


def assigned_devices() -> list[torch.device]:
    """Every GPU that CUDA_VISIBLE_DEVICES lists, or else the CPU, once for each rank."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not listed:
        return [torch.device("cpu")] * int(os.environ.get("BATCHRUN_CPU_RANKS", 1))
    count = listed.count(",") + 1
    if not torch.cuda.is_available() or torch.cuda.device_count() < count:
        together = " together" if count > 1 else ""
        raise JobError(f"the GPU {listed} cannot be used{together}; check CUDA_VISIBLE_DEVICES and --devices")
    return [torch.device("cuda", index) for index in range(count)]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return native.has_native_bf16()


def native_precision(devices: list[torch.device]) -> str:
    return "bf16" if all(map(has_native_bf16, devices)) else "fp32"


def why_int8_is_slow(device: torch.device) -> str | None:
    """Of products with 8-bit activations."""
    if device.type != "cpu":
        return "a GPU has no kernel for it"
    if native.has_matrix_units():
        return "it does not use this processor's matrix units (AMX)"
    return None if native.has_int8_dots() else "this processor has no 512-bit int8 dot products (AVX-512 VNNI)"


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
