"""What the decoder needs of a mixer, which is the part of a layer that lets tokens see each other."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement, PlainKernels
from batchrun.runtime.models.projections import LayerSource, Projection
from batchrun.runtime.scheduling.step import Step

KV_SLOT_AXIS = 2

MIXERS: dict[str, type["Mixer"]] = {}  # Every kind of mixer, by the name that a config gives to a layer.


class State(Enum):
    """What a mixer keeps between steps."""

    KV_CACHE = auto()  # An entry for each token, along KV_SLOT_AXIS. Any prefix can be shared or returned to.
    RECURRENT = auto()  # One entry for each sequence, along axis 0. It holds only what follows the newest token.


class StepTables:
    """What the layers on one device have in common in one step. Making it uploads every table that they read."""

    placements: list[Placement]  # RoPE's angles. The caller sets them when the step runs.

    def __init__(self, config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> None:
        self.slots = kernels.tables.upload(step.slots)
        self.adapted: Tensor | None = None  # The numbers of the rows that the adapter applies to.
        self.plans: dict[str, Any] = {}  # What `Mixer.plan` returned, by the mixer's name.
        for name, mixer_class in MIXERS.items():
            its_layers = [layer for layer in layers if config.mixer_of(layer) == name]
            if its_layers:
                self.plans[name] = mixer_class.plan(config, kernels, step, its_layers)


class Mixer(ABC):
    """One layer's mixer. Defining a subclass enters it in MIXERS."""

    name: ClassVar[str]
    state: ClassVar[State]

    output: Projection  # Applied by the layer, and only to the rows that are still needed.
    slot_bytes = 0  # What it keeps for each token.
    state_bytes = 0  # What it keeps for each sequence.

    def __init_subclass__(cls) -> None:
        MIXERS[vars(cls)["name"]] = cls

    @abstractmethod
    def __init__(self, source: LayerSource, input_size: int) -> None:
        """Take the mixer's weights from `source`."""

    @staticmethod
    @abstractmethod
    def plan(config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> Any:
        """Return what these layers share in a step. Upload through `kernels.tables`, so that graphs can replay it."""

    @abstractmethod
    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        """Return uninitialised tensors for its state, laid out as `state` says."""

    @abstractmethod
    def __call__(self, hidden: Tensor, cache: list[Tensor], tables: StepTables) -> Tensor:
        """Mix `hidden` [rows, input_size], update `cache`, and return the input of `output`. Only launch work."""
