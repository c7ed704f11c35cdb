"""The interface of a mixer: the part of a decoder layer that lets tokens see each other, such as attention.

A step is one forward pass, with a row for each token. Its "tables" are index tensors, such as each row's cache slot.
They are uploaded before the step runs, so that a CUDA graph can capture the run.
"""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement, PlainKernels
from batchrun.runtime.models.projections import LayerSource, Projection
from batchrun.runtime.scheduling.step import Step

KV_SLOT_AXIS = 2  # A layer's KV cache is [keys or values, KV heads, slots, head_dim].

MIXERS: dict[str, type["Mixer"]] = {}  # Every kind of mixer, by the name that a config gives to a layer.


class State(Enum):
    """What a mixer keeps between steps."""

    KV_CACHE = auto()  # An entry for each token, along KV_SLOT_AXIS. Any prefix can be shared or resumed from.
    RECURRENT = auto()  # One entry for each sequence, along axis 0. Only the state after the newest token exists.


class StepTables:
    """The inputs that all layers on one device share in a step. The constructor uploads their index tensors."""

    # These two are set when the step runs.
    placements: list[Placement]  # Slots, cosines and sines for each of `config.layer_kinds`.
    layer_inputs: Tensor  # [rows, layers * layer_input_size]

    def __init__(self, config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> None:
        self.slots = kernels.tables.upload(step.slots)
        self.adapted: Tensor | None = None  # The indices of the rows that the LoRA adapter applies to.
        self.plans: dict[str, Any] = {}  # What `Mixer.plan` returned, by the mixer's name.
        for name, mixer_class in MIXERS.items():
            mixer_layers = [layer for layer in layers if config.mixer_of(layer) == name]
            if mixer_layers:
                self.plans[name] = mixer_class.plan(config, kernels, step, mixer_layers)


class Mixer(ABC):
    """One layer's mixer. Defining a subclass with a name registers it in MIXERS."""

    name: ClassVar[str]
    state: ClassVar[State]

    output: Projection  # The output projection. The layer applies it, so that it can first drop unneeded rows.
    slot_bytes = 0  # The bytes of cache that it keeps for each token.
    state_bytes = 0  # The bytes of recurrent state that it keeps for each sequence.

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):  # A family's variant of a mixer inherits its name, and must not replace it.
            MIXERS[cls.name] = cls

    @abstractmethod
    def __init__(self, source: LayerSource, input_size: int) -> None:
        """Take the mixer's weights from `source`."""

    @staticmethod
    @abstractmethod
    def plan(config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> Any:
        """Prepare the data that these layers share in a step.

        Upload tensors through `kernels.tables`, so that a CUDA graph can be replayed with new contents.
        """

    @abstractmethod
    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        """Return uninitialised tensors for its state, laid out as `state` says."""

    @abstractmethod
    def __call__(self, hidden: Tensor, cache: list[Tensor], tables: StepTables) -> Tensor:
        """Mix `hidden` [rows, input_size], update `cache`, and return the input of the output projection.

        This must only launch kernels, with no uploads or waits for the device, so that a CUDA graph can capture it.
        """
