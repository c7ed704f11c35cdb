"""The engines that a job can name with --engine."""

from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.engines.spec import BatchrunSpec, EngineSpec
from batchrun.runtime.engines.vllm.spec import VllmSpec

ENGINES: dict[str, EngineSpec] = {
    "batchrun": BatchrunSpec(),
    "vllm": VllmSpec(),
}


def spec_of(options: EngineOptions) -> EngineSpec:
    """Return the description of the engine that the options name."""
    return ENGINES[options.engine]
