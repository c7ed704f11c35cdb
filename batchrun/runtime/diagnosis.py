"""Tests one worker's devices for `batchrun doctor`, and returns the findings that `jobs/doctor.py` prints."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from batchrun.core.errors import JobError, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.device.hardware import assigned_devices, device_name, free_bytes, native_precision
from batchrun.runtime.engine import Engine
from batchrun.runtime.engines.loading import load_named_engine
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.selection import select_kernels
from batchrun.runtime.kernels.self_check import OPERATIONS, TYPICAL
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.weights import PRECISIONS, QUANTISED

_WEIGHTS_MEMORY_FRACTION = 0.8  # Weights may take this fraction of free memory, leaving the rest for the KV cache.

Findings = dict[str, Any]


def diagnose(load_config: LoadConfig | None, precision: str | None, memory_sharers: int) -> Findings:
    """Test this process's devices by running the model, or only the kernels if `load_config` is None.

    `memory_sharers` is the number of workers that share each device's memory.
    """
    findings: Findings = {
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "notices": [],
        "problems": [],
    }
    try:
        devices = assigned_devices()
        native = native_precision(devices)
        free_sizes = [free_bytes(device) // memory_sharers for device in devices]
        findings["devices"] = [
            {"name": device_name(device), "free_bytes": size} for device, size in zip(devices, free_sizes, strict=True)
        ]
        precision = precision or (load_config.checkpoint.precision_on(native) if load_config else native)
        findings["precision"] = precision
        dtype = torch.float32 if precision == "fp32" else PRECISIONS[native]
        bytes_per_weight = 1 if precision in QUANTISED else dtype.itemsize
        # This is the number of parameters of the largest model that would fit.
        findings["largest_model"] = int(_WEIGHTS_MEMORY_FRACTION * sum(free_sizes) / bytes_per_weight)
        if load_config:
            _try_model(replace(load_config, precision=precision), devices, memory_sharers, findings)
        else:
            _try_kernels(devices, dtype, findings)
    except JobError as error:
        findings["problems"].append(str(error))
    return findings


def _try_kernels(devices: list[torch.device], dtype: torch.dtype, findings: Findings) -> None:
    """Check the kernels at the shapes of a typical model."""
    kernel_sets = [select_kernels(device, dtype, TYPICAL, findings["notices"].append) for device in devices]
    distinct_names = dict.fromkeys(kernels.name for kernels in kernel_sets)
    findings["kernels"] = ",".join(distinct_names)
    _note_self_check(kernel_sets, findings)


def _try_model(load_config: LoadConfig, devices: list[torch.device], memory_sharers: int, findings: Findings) -> None:
    """Load the model, and generate a few tokens with it."""
    engine = load_named_engine(load_config, devices, findings["notices"].append, memory_sharers)
    if isinstance(engine, Engine):  # This is batchrun's own engine, as opposed to vLLM.
        _describe_engine(engine, findings)
    else:
        findings["kernels"] = engine.numerics["engine"]
    request_id = 0
    key = ("doctor", None)
    query = Query(Settings(max_tokens=3), prompt_token_ids=[1, 2, 3])
    engine.submit(request_id, key, query)
    while not engine.is_idle:
        for _, outcome in engine.step():
            if isinstance(outcome, RowError):
                findings["problems"].append(outcome.problem)


def _describe_engine(engine: Engine, findings: Findings) -> None:
    num_slots = engine.scheduler.cache.slots.capacity
    # Each running sequence needs one recurrent state and at least one slot. Only recurrent models have any states.
    num_states = engine.scheduler.cache.states.capacity
    findings["kernels"] = engine.kernels
    findings["model"] = {
        "bytes_per_token": engine.network.slot_bytes,
        "cache_tokens": num_slots,
        "max_length": engine.renderer.max_length,
        "max_batch": min(engine.scheduler.max_batch, num_states or num_slots),
    }
    if num_slots < engine.renderer.max_length:
        findings["notices"].append(f"requests of more than {num_slots:,} tokens will not fit in the cache")
    _note_self_check(engine.network.layer_kernels, findings)


def _note_self_check(kernel_sets: list[PlainKernels], findings: Findings) -> None:
    """Record which optimised kernels matched the plain PyTorch reference kernels in the start-up check."""
    failed = sorted({operation for kernels in kernel_sets for operation in kernels.failed})
    # The fast kernels subclass PlainKernels, so `isinstance` could not tell them apart.
    has_fast_kernels = any(type(kernels) is not PlainKernels for kernels in kernel_sets)
    if has_fast_kernels:
        findings["self_check"] = {name.removeprefix("plan_"): name not in failed for name in OPERATIONS}
    findings["problems"] += [f"the fast {name.removeprefix('plan_')} kernel failed its self-check" for name in failed]
