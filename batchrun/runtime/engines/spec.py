"""Describes an engine without loading it. It does not import torch, so that a job with nothing to do exits quickly."""

from collections.abc import Mapping
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.load_config import LoadConfig


class EngineSpec:
    """Describes one value of --engine. The defaults describe an engine that accepts every request."""

    # The engine's name in messages to the user.
    title: str
    # The function that loads the engine, as "module:function". It takes the same arguments as `load_named_engine`.
    loader: str
    # Whether the engine runs batchrun's own model implementations, which can expose their hidden states.
    runs_own_networks: bool = False
    # Whether it also runs on GPUs that have no CUDA driver, such as AMD's.
    runs_without_cuda: bool = False
    # Whether --gpus-per-worker can split a model among processes on a CPU.
    has_cpu_ranks: bool = False
    # Whether `refusal_of` can ever return an error. If not, a job can skip checking its requests in advance.
    refuses_requests: bool = False

    def refuse_job(
        self, load_config: LoadConfig, precision: str, defaults: Mapping[str, Any], requires_installed: bool
    ) -> None:
        """Raise Refusal if the engine cannot run a job with these settings.

        `defaults` are the job's settings for all requests. With `requires_installed`, also refuse a missing engine.
        """
        if load_config.options.engine_option:
            raise Refusal("--engine-option needs --engine vllm")

    def refusal_of(self, query: Query) -> RowError | None:
        """Return why the engine cannot answer this query, or None if it can."""
        return None

    def identity_facts(self, options: EngineOptions) -> dict[str, str]:
        """Return the engine options that change answers, and so are stored as part of the model identity."""
        return {}


class BatchrunSpec(EngineSpec):
    """Describes batchrun's own engine."""

    title = "batchrun"
    loader = "batchrun.runtime.loading:load_engine"
    runs_own_networks = True
