"""The layers of batchrun's own decoder. A family subclasses them where its architecture differs.

A layer's "mixer" is its attention, or its recurrent equivalent. The "read" rows are those whose logits are needed, and
the "adapted" rows are those that a LoRA adapter applies to.
"""

from typing import NamedTuple

from torch import Tensor

from batchrun.runtime.config import ATTENTION
from batchrun.runtime.models.mixers import MIXERS, StepTables
from batchrun.runtime.models.mixers.attention import SelfAttention
from batchrun.runtime.models.mlps import DenseMlp, Mixture, Mlp
from batchrun.runtime.models.projections import LayerSource


class ReadRows(NamedTuple):
    """The rows of a step whose logits are read."""

    rows: Tensor
    adapted: Tensor | None  # The positions in `rows` of the adapted rows, or None if there are none.


class Layer:
    """A mixer and an MLP, each with a norm before it."""

    can_drop_rows = True  # Whether `forward` supports its `read` argument, and so can skip the MLP for other rows.
    attention_class: type[SelfAttention] = SelfAttention
    mlp_norm_name = "post_attention_layernorm"

    def __init__(self, source: LayerSource, mixer_inputs: int | None = None) -> None:
        """Load the layer's weights. `mixer_inputs` is the width of the mixer's input, by default the hidden size."""
        config = source.config
        self.kernels = source.kernels
        self.epsilon = config.norm_epsilon
        self.load_norms(source)
        mixer_name = config.mixer_of(source.index)
        mixer_class = self.attention_class if mixer_name == ATTENTION else MIXERS[mixer_name]
        self.mixer = mixer_class(source, mixer_inputs or config.hidden_size)
        self.mlp = self.load_mlp(source)

    def load_norms(self, source: LayerSource) -> None:
        self.mixer_norm = source.norm("input_layernorm", source.config.hidden_size)
        self.mlp_norm = source.norm(self.mlp_norm_name, source.config.hidden_size)

    def load_mlp(self, source: LayerSource) -> Mlp:
        config = source.config
        if config.experts and source.index in config.experts.layers:
            return Mixture(source, config.experts)
        return DenseMlp(source, "mlp", config.intermediate_size)

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], tables: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `residual` and `update`, both [rows, hidden].

        The residual stream is `residual + update`. The addition is left to the next `add_and_norm`, which does it in
        place. If `read` is given, all other rows are dropped after the mixer has written them to the cache.
        """
        mixed = self.mixer(self.mixer_input(residual, update), cache, tables)
        adapted = tables.adapted
        if read is not None:
            if not len(read.rows):
                return residual[:0], update[:0]
            residual = residual[read.rows]
            mixed = mixed[read.rows]
            adapted = read.adapted
        mixer_update = self.mixer.output(mixed, adapted)
        return residual, self.feed_forward(residual, mixer_update, adapted)

    def mixer_input(self, residual: Tensor, update: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return what the mixer reads."""
        return self.kernels.add_and_norm(residual, update, self.mixer_norm, self.epsilon)

    def mlp_input(self, residual: Tensor, update: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return what the MLP reads."""
        return self.kernels.add_and_norm(residual, update, self.mlp_norm, self.epsilon)

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        """Add the mixer's `update` to `residual` in place, and return the MLP's update."""
        return self.mlp(self.mlp_input(residual, update), adapted)


class PostNormLayer(Layer):
    """A layer that normalises the outputs of its mixer and its MLP before adding them to the residual stream."""

    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(self, source: LayerSource) -> None:
        super().__init__(source)
        self._norm_after_mixer = source.norm("post_attention_layernorm", source.config.hidden_size)
        self._norm_after_mlp = source.norm("post_feedforward_layernorm", source.config.hidden_size)

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        mixer_update = self.normed(update, self._norm_after_mixer)
        return self.normed(self.mlp_update(residual, mixer_update, adapted), self._norm_after_mlp)

    def mlp_update(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        """Add the mixer's normalised `update` to `residual` in place, and return the MLP's output before its norm."""
        return super().feed_forward(residual, update, adapted)

    def normed(self, values: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.norm(values, weight, self.epsilon)
