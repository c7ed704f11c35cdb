"""Describes an engine without loading it. It does not import torch, so that a job with nothing to do exits quickly."""

from collections.abc import Mapping
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompt_format import PromptFormat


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
    # Whether the engine implements `SessionEngine`, which `batchrun.Engine`, `ask` and `tune` need.
    serves_sessions: bool = False
    # How many positions of the model's length it needs beyond those that predict a scored text.
    tokens_after_scored: int = 0

    @property
    def refuses_requests(self) -> bool:
        """Whether this spec overrides `refusal_of`. If not, a job can skip checking its requests in advance."""
        return type(self).refusal_of is not EngineSpec.refusal_of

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
        """Return what this engine adds to the model identity. Rows of different identities are never mixed.

        By default that is its name. An engine that gives the model's own answers returns only the options that change
        them, so that a job can move between it and batchrun's engine.
        """
        return {"engine": options.engine}


class BatchrunSpec(EngineSpec):
    """Describes batchrun's own engine."""

    title = "batchrun"
    loader = "batchrun.runtime.own_engines:load_own_engine"
    runs_own_networks = True
    serves_sessions = True

    def refuse_job(
        self, load_config: LoadConfig, precision: str, defaults: Mapping[str, Any], requires_installed: bool
    ) -> None:
        super().refuse_job(load_config, precision, defaults, requires_installed)
        if load_config.encoder_kind is None:
            return
        options = load_config.options
        is_given = {
            "--adapter": load_config.adapter,
            "--chat-template": load_config.checkpoint.template_file,
            "--prompt-format": load_config.prompt_format != PromptFormat(),
            "--speculate": options.drafter,
            "--kv-stats": options.kv_stats,
            "--tap-layers": load_config.tap_layers,
            "--evidence": load_config.finds_evidence,
            f"--precision {precision}": precision.startswith("int8"),
        }
        for flag, value in is_given.items():
            if value:
                raise load_config.checkpoint.refusal(f"it is an encoder, which has no use for {flag}; leave that out")

    def identity_facts(self, options: EngineOptions) -> dict[str, str]:
        return {}
