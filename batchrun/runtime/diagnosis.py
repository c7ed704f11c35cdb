"""What `batchrun doctor` learns about one worker's devices, by trying them."""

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
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.weights import QUANTISED

_WEIGHTS_SHARE = 0.8  # What leaves a cache of a useful size.

Findings = dict[str, Any]


def diagnose(load_config: LoadConfig | None, precision: str | None, memory_sharers: int) -> Findings:
    notices: list[str] = []
    found: Findings = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    found |= {"notices": notices, "problems": []}
    try:
        devices = assigned_devices()
        native, free = native_precision(devices), [free_bytes(each) // memory_sharers for each in devices]
        found["devices"] = [
            {"name": device_name(device), "free_bytes": size} for device, size in zip(devices, free, strict=True)
        ]
        found["precision"] = precision or native
        dtype = torch.bfloat16 if native == "bf16" and precision != "fp32" else torch.float32
        found["largest_model"] = int(
            _WEIGHTS_SHARE * sum(free) / (1 if found["precision"] in QUANTISED else dtype.itemsize)
        )
        if load_config:
            _try_model(replace(load_config, precision=found["precision"]), devices, memory_sharers, found)
        else:
            sets = [select_kernels(device, dtype, TYPICAL, notices.append) for device in devices]
            found["kernels"] = ",".join(dict.fromkeys(each.name for each in sets))
            _note_self_check(sets, found)
    except JobError as error:
        found["problems"].append(str(error))
    return found


def _try_model(load_config: LoadConfig, devices: list[torch.device], memory_sharers: int, found: Findings) -> None:
    engine = load_named_engine(load_config, devices, found["notices"].append, memory_sharers)
    if isinstance(engine, Engine):
        _describe(engine, found)
    else:
        found["kernels"] = engine.numerics["engine"]
    engine.submit(0, ("doctor", None), Query(Settings(max_tokens=3), prompt_token_ids=[1, 2, 3]))
    while not engine.is_idle:
        found["problems"] += [outcome.problem for _, outcome in engine.step() if isinstance(outcome, RowError)]


def _describe(engine: Engine, found: Findings) -> None:
    network, slots = engine.network, engine.scheduler.cache.slots.capacity
    found["kernels"] = engine.kernels
    found["model"] = {
        "bytes_per_token": network.slot_bytes,
        "cache_tokens": slots,
        "max_length": engine.renderer.max_length,
        "max_batch": min(engine.scheduler.max_batch, engine.scheduler.cache.states.capacity or slots),
    }
    if slots < engine.renderer.max_length:
        found["notices"].append(f"requests of more than {slots:,} tokens will not fit in the cache")
    if isinstance(network, Decoder):
        _note_self_check(list({layer.kernels for layer in network.layers}), found)


def _note_self_check(sets: list[PlainKernels], found: Findings) -> None:
    failed = sorted({operation for each in sets for operation in each.failed})
    if any(type(each) is not PlainKernels for each in sets):
        found["self_check"] = {name.removeprefix("plan_"): name not in failed for name in OPERATIONS}
    found["problems"] += [f"the fast {name.removeprefix('plan_')} kernel failed its self-check" for name in failed]
