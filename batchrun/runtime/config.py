"""A model's shape, and the features that it supports. `models/config.py` reads these from a checkpoint.

A "tuned family" is an architecture that batchrun implements itself. Any other model takes the "general path", on which
transformers runs it. A layer's "mixer" is the part that lets tokens see each other: attention, or a recurrent layer.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

ATTENTION = "attention"  # The name of the usual mixer in `models.mixers.MIXERS`.
# The constants of the clamped gate. See `Nonlinearities`.
CLAMPED_GATE_LIMIT = 7.0
CLAMPED_GATE_SLOPE = 1.702


class Feature(Enum):
    """Something that only some models can do. `models/features.py` answers whether a model can."""

    ADAPTERS = auto()  # It can apply a LoRA adapter.
    QUANTISED_PRECISIONS = auto()  # Its weights can be quantised as they are loaded.
    SEVERAL_DEVICES = auto()  # Its layers can be spread over devices.
    HIDDEN_STATES = auto()  # The cache can keep hidden states, for --tap-layers, linear probes and `evidence`.
    EARLY_EXIT = auto()  # It can stop after some of its layers, and run the rest later if needed.
    CUDA_GRAPHS = auto()  # It plans a step separately from the kernel launches, so a CUDA graph can capture those.
    LEARNED_DRAFTERS = auto()  # Draft heads, EAGLE-3 or a smaller model can propose tokens for it.
    DRAFT_MODEL = auto()  # It can propose tokens for a larger model.
    DRAFT_HEAD_TRAINING = auto()  # Draft heads for speculative decoding can be trained on it.
    KV_PRUNING = auto()  # Unimportant generated tokens can be dropped from its KV cache.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The fields that every model has. A model with a plain ModelConfig, and not a subclass, takes the general path."""

    # The features of this class of model. One of a model's mixers may still rule a feature out.
    features: ClassVar[frozenset[Feature]] = frozenset()

    family: str
    hf_config: Any = None  # The config as transformers holds it.
    notices: tuple[str, ...] = ()  # Shown to the user when the model is loaded.
    vocab_size: int
    num_layers: int
    passes: int = 1  # The number of times each token runs through the layers. `num_layers` is the total over passes.
    max_length: int
    # With LongRoPE, all tokens of a sequence that is longer than this use other frequencies.
    long_rope_after: int | None = None
    exit_depth: int | None = None  # The number of layers before the early exit.
    placeholder_ids: frozenset[int] = frozenset()  # The placeholder tokens for images or video.
    reads_images: bool = False
    is_batched: bool = True  # Whether it can run several sequences at once.

    @property
    def mixer_names(self) -> set[str]:
        """The names of the mixers that its layers use. None are known on the general path."""
        return set()


class Heads(NamedTuple):
    """The sizes of an attention layer."""

    query_heads: int
    kv_heads: int
    dim: int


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
        """The total width of the concatenated queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertShape:
    """The sizes of a mixture of experts."""

    count: int  # The number of routed experts in a layer.
    chosen: int  # The number of experts that each token is routed to.
    size: int  # The intermediate size of one expert.
    layers: frozenset[int]  # The layers that have experts. The others have a dense MLP.
    renormalises: bool = True  # Whether the routing weights of the chosen experts add up to 1.
    has_biases: bool = False  # Whether the experts' two products add biases.
    shared_size: int = 0  # The intermediate size of the shared expert, which every token uses, or 0 if there is none.


@dataclass(frozen=True)
class Nonlinearities:
    """The non-linear functions that differ between model families."""

    is_gelu: bool = False  # Whether the MLP's gate uses the tanh approximation of GELU instead of SiLU.
    # Whether the gate is gpt-oss's: g * sigmoid(SLOPE * g) * (u + 1), with g at most LIMIT, and u within ±LIMIT.
    is_clamped: bool = False
    score_cap: float = 0.0  # If non-zero, each attention score becomes cap * tanh(score / cap).


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    """A model of a tuned family, which batchrun's own decoder runs."""

    features: ClassVar[frozenset[Feature]] = frozenset(Feature)

    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: dict[int, int | None]  # Maps each attention layer to its sliding window, or None for full attention.
    other_mixers: dict[int, str] = field(default_factory=dict)  # Maps each non-attention layer to its mixer's name.
    delta: DeltaShape | None = None
    experts: ExpertShape | None = None
    nonlinearities: Nonlinearities = Nonlinearities()
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # Attention scores are multiplied by this, in addition to 1 / sqrt(head_dim).
    norm_epsilon: float
    norm_offset: float = 0.0  # This is added to the stored norm weights. Gemma, for example, scales by 1 + weight.
    rope_frequencies: tuple[float, ...]  # There is one frequency for each pair of dimensions that RoPE rotates.
    rope_axes: tuple[int, ...] = ()  # For images, the position axis (time, row or column) that each frequency uses.
    rope_amplitude: float = 1.0  # RoPE's cosines and sines are multiplied by this, as in YaRN.
    long_rope_frequencies: tuple[float, ...] = ()  # These replace `rope_frequencies` past `long_rope_after`.
    # Some models have a second kind of attention layer, in which the fields in `second_changes` have other values.
    second_layers: frozenset[int] = frozenset()
    second_changes: dict[str, Any] = field(default_factory=dict)
    # Maps each layer that has no keys and values to the earlier one whose cache it reads. These are the last layers.
    shared_kv: dict[int, int] = field(default_factory=dict)
    layer_input_size: int = 0  # The width of the embedding that each layer gets for a token, besides the residual.
    has_sinks: bool = False  # Whether each head's softmax has one more score, a learned one, for a key without a value.
    is_fused: bool = False  # Whether the checkpoint stores one qkv_proj weight for queries, keys and values.
    is_quantised: bool = False  # Whether any weights will be quantised once they are loaded.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Whether each head's query and key are normed.
    output_gate: bool = False  # Whether attention's output is multiplied by a sigmoid gate.
    is_encoder: bool = False  # Whether these are the sizes of a BERT-like encoder, which shares the kernels.
    tied_head: bool = False  # Whether the LM head shares its weights with the embedding.

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_kv_heads, self.head_dim)

    @cached_property
    def layer_kinds(self) -> list["DecoderConfig"]:
        """The config of the usual layers, and then that of the second kind, if there is one."""
        return [self, replace(self, **self.second_changes)] if self.second_layers else [self]

    def kind_of(self, layer: int) -> int:
        """Return a layer's index into `layer_kinds`."""
        return 1 if layer in self.second_layers else 0

    def of_layer(self, layer: int) -> "DecoderConfig":
        """Return the config with the sizes of one layer."""
        return self.layer_kinds[self.kind_of(layer)]

    def mixer_of(self, layer: int) -> str:
        """Return the name of a layer's mixer, which is a key of `models.mixers.MIXERS`."""
        return ATTENTION if layer in self.windows else self.other_mixers[layer]

    @property
    def mixer_names(self) -> set[str]:
        return {self.mixer_of(layer) for layer in range(self.num_layers)}
