"""What a job needs to know of an engine. It imports no torch, so that a job with nothing to do stays quick."""

from collections.abc import Mapping
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.load_config import LoadConfig


class EngineSpec:
    """Describes one value of --engine. The defaults are those of an engine that takes every request."""

    # The name by which messages call it.
    title: str
    # A function's name, as "module:function". It takes the arguments of `load_named_engine`, and returns the engine.
    loader: str
    # Whether it runs batchrun's own networks, which can show their hidden states.
    runs_own_networks: bool = False
    # Whether it also runs on GPUs that have no CUDA driver, such as AMD's.
    runs_without_cuda: bool = False
    # Whether --gpus-per-worker can split a model among processes on a CPU.
    has_cpu_ranks: bool = False
    # Whether `refusal_of` ever refuses. If not, a job need not read its requests to find out.
    refuses_requests: bool = False

    def refuse_job(self, load_config: LoadConfig, precision: str, defaults: Mapping[str, Any], is_to_run: bool) -> None:
        """Raise Refusal if the engine cannot run a job with these settings. Only `is_to_run` needs it installed."""
        if load_config.options.engine_option:
            raise Refusal("--engine-option needs --engine vllm")

    def refusal_of(self, query: Query) -> RowError | None:
        """Return why the engine cannot answer this query, or None if it can."""
        return None

    def identity_facts(self, options: EngineOptions) -> dict[str, str]:
        """Return those of the engine's options that change answers, and so belong to the model's identity."""
        return {}


class BatchrunSpec(EngineSpec):
    """Describes batchrun's own engine."""

    title = "batchrun"
    loader = "batchrun.runtime.loading:load_engine"
    runs_own_networks = True
