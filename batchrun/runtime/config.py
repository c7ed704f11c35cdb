"""A model's shape, and what it can do."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of any model. One that has no more than this takes the general path."""

    family: str
    stock: Any = None  # The config as transformers holds it.
    notices: tuple[str, ...] = ()
    vocab_size: int
    num_layers: int
    max_length: int
    exit_depth: int | None = None
    placeholder_ids: frozenset[int] = frozenset()  # Tokens that stand for images or video.
    reads_images: bool = False
    is_batched: bool = True  # Whether it can run several sequences at once.


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    @property
    def channels(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertShape:
    count: int
    chosen: int  # By each token.
    size: int
    layers: frozenset[int]  # The others have a dense MLP.
    renormalises: bool = True  # Whether the shares of the chosen ones add up to 1.
    shared_size: int = 0


@dataclass(frozen=True)
class Nonlinearities:
    """What a model's kernels compute, where families differ."""

    is_gelu: bool = False  # Whether the MLP's gate is GELU in its tanh form, and not SiLU.
    score_cap: float = 0.0  # If set, an attention score is cap * tanh(score / cap).


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: dict[int, int | None]  # By layer. A layer that is not here is a gated-delta layer.
    delta: DeltaShape | None = None
    experts: ExpertShape | None = None
    nonlinearities: Nonlinearities = Nonlinearities()
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # Of attention, besides one over the root of head_dim.
    norm_epsilon: float
    norm_offset: float = 0.0  # Added to the stored weights of norms.
    rope_frequencies: tuple[float, ...]  # One for each pair of dimensions that turns.
    rope_axes: tuple[int, ...] = ()  # Which of a picture's time, row and column each frequency follows.
    rope_amplitude: float = 1.0
    second_rope_frequencies: tuple[float, ...] = ()  # As many as the first.
    second_rope_layers: frozenset[int] = frozenset()
    is_fused: bool = False  # Whether the files have qkv_proj and gate_up_proj.
    is_quantised: bool = False  # Whether any weights will be.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    output_gate: bool = False
    tied_head: bool = False
    passes: int = 1  # How often the layers run. `num_layers` counts them all.
