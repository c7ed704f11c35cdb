"""A model's shape, and the features that it supports. `models/config.py` reads these from a checkpoint.

A "tuned family" is an architecture that batchrun implements itself. Any other model takes the "general path", on which
transformers runs it. A layer's "mixer" is the part that lets tokens see each other: attention, or a recurrent layer.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar

ATTENTION = "attention"  # The name of the usual mixer in `models.mixers.MIXERS`.


class Feature(Enum):
    """Something that only some models can do. `models/features.py` answers whether a model can."""

    ADAPTERS = auto()
    QUANTISED_PRECISIONS = auto()  # Its weights can be quantised as they are loaded.
    SEVERAL_DEVICES = auto()  # Its layers can be spread over devices.
    HIDDEN_STATES = auto()  # The cache can keep the residual stream, for taps, linear probes and evidence.
    EARLY_EXIT = auto()  # It can run in stages, and be read after the first.
    CUDA_GRAPHS = auto()  # A step is planned apart from its launches, so that these can be captured.
    LEARNED_DRAFTERS = auto()  # Draft heads, EAGLE-3 or a smaller model can propose tokens for it.
    DRAFT_MODEL = auto()  # It can propose tokens for a larger model.
    DRAFT_HEAD_TRAINING = auto()
    KV_PRUNING = auto()


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of any model. One that has no more than this takes the general path."""

    # What this kind of model supports, unless one of its mixers rules it out.
    features: ClassVar[frozenset[Feature]] = frozenset()

    family: str
    hf_config: Any = None  # The config as transformers holds it.
    notices: tuple[str, ...] = ()  # Shown to the user when the model is loaded.
    vocab_size: int
    num_layers: int
    passes: int = 1  # How often the layers run. `num_layers` counts the layers of all passes.
    max_length: int
    exit_depth: int | None = None  # The number of layers before the early exit.
    placeholder_ids: frozenset[int] = frozenset()  # Tokens that stand for images or video.
    reads_images: bool = False
    is_batched: bool = True  # Whether it can run several sequences at once.

    @property
    def mixer_names(self) -> set[str]:
        """The names of the mixers that its layers use. None are known on the general path."""
        return set()


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of a gated-delta layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int  # The number of tokens that its convolution sees.

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertShape:
    """The sizes of a mixture of experts."""

    count: int
    chosen: int  # The number of experts that each token is routed to.
    size: int  # The intermediate size of one expert.
    layers: frozenset[int]  # The other layers have a dense MLP.
    renormalises: bool = True  # Whether the routing weights of the chosen experts add up to 1.
    shared_size: int = 0  # The intermediate size of an expert that every token takes, if there is one.


@dataclass(frozen=True)
class Nonlinearities:
    """What a model's kernels compute, where families differ."""

    is_gelu: bool = False  # Whether the MLP's gate is GELU in its tanh form, and not SiLU.
    score_cap: float = 0.0  # If set, an attention score is cap * tanh(score / cap).


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    """A model of a tuned family, which batchrun's own decoder runs."""

    features: ClassVar[frozenset[Feature]] = frozenset(Feature)

    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: dict[int, int | None]  # For each attention layer, its sliding window, or None if it sees everything.
    other_mixers: dict[int, str] = field(default_factory=dict)  # For each other layer, the name of its mixer.
    delta: DeltaShape | None = None
    experts: ExpertShape | None = None
    nonlinearities: Nonlinearities = Nonlinearities()
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # Multiplies attention scores, besides one over the root of head_dim.
    norm_epsilon: float
    norm_offset: float = 0.0  # Added to the stored weights of norms.
    rope_frequencies: tuple[float, ...]  # One for each pair of dimensions that rotates.
    rope_axes: tuple[int, ...] = ()  # Which of a picture's time, row and column each frequency follows.
    rope_amplitude: float = 1.0
    second_rope_frequencies: tuple[float, ...] = ()  # As many as the first.
    second_rope_layers: frozenset[int] = frozenset()  # The layers that use the second frequencies.
    is_fused: bool = False  # Whether the files have qkv_proj and gate_up_proj.
    is_quantised: bool = False  # Whether any weights will be quantised once they are loaded.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Whether each head's query and key are normed.
    output_gate: bool = False  # Whether attention's output is multiplied by a sigmoid gate.
    tied_head: bool = False

    def mixer_of(self, layer: int) -> str:
        """Return the name of a layer's mixer, which is a key of `models.mixers.MIXERS`."""
        return ATTENTION if layer in self.windows else self.other_mixers[layer]

    @property
    def mixer_names(self) -> set[str]:
        return {self.mixer_of(layer) for layer in range(self.num_layers)}
