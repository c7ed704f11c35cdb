"""LULUV2: a Llama that can run its whole stack of layers twice, in a first and a second pass.

In the second pass, each layer's change to the residual stream is scaled by a gate. A small MLP, the layer's "refiner",
then adds a correction. The refiner sees the layer's input, and is conditioned on the layer's first-pass output:

    output = input + layer_gate * (layer(input) - input) + correction_gate * mlp(input, first_pass_output)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.checkpoints.outline import second_passes
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.families.family import Family
from batchrun.runtime.models.layers import Layer, ReadRows
from batchrun.runtime.models.mixers import StepTables
from batchrun.runtime.models.single_file.lulu import SECOND_PASS_PREFIXES, base_tensors
from batchrun.runtime.models.weights import PRECISIONS, Refuse, Weights, in_files, in_memory, load_pickled

_REFINER_EPSILON = 1e-6  # The refiner's norms always use this value, regardless of the config's epsilon.


class _Refiner:
    """Corrects one layer's output in the second pass, with a small MLP that also sees its output in the first."""

    def __init__(
        self, weights: Weights, prefix: str, hidden_size: int, layer_gate: Tensor, kernels: PlainKernels
    ) -> None:
        def take(name: str, *shape: int) -> Tensor:
            return weights.take(f"{prefix}.{name}", *shape).to(kernels.device, torch.float32)

        rank = weights.outputs_of(f"{prefix}.down")
        self._dtype = kernels.dtype
        self._sigmoid = kernels.sigmoid
        self._input_norm = take("x_norm.weight", hidden_size)
        self._condition_norm = take("cond_norm.weight", hidden_size)
        # The checkpoint's down projection takes the concatenation [input, first-pass output]. Split it in two, so that
        # each half can be applied during the pass that produces its input.
        down_weight = take("down.weight", rank, 2 * hidden_size).to(kernels.dtype)
        input_half, condition_half = down_weight.chunk(2, dim=1)
        self._input_down = kernels.linear(input_half.contiguous(), None)
        self._condition_down = kernels.linear(condition_half.contiguous(), None)
        self._up = kernels.linear(take("up.weight", hidden_size, rank).to(kernels.dtype), None)
        self._correction_gate = take("gate").sigmoid().item()
        self._layer_gate = layer_gate.float().sigmoid().item()

    def remember(self, first_pass_output: Tensor) -> None:
        """Project and store the first-pass output, for `refine` to use during the same run of the whole model."""
        self._condition = self._condition_down(self._normed(first_pass_output, self._condition_norm))

    def refine(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        """Return the second pass's output [rows, hidden], which overwrites `layer_input`."""
        inner = self._input_down(self._normed(layer_input, self._input_norm)) + self._condition
        del self._condition
        activated = inner * self._sigmoid(inner.float())  # SiLU.
        correction = self._up(activated.to(self._dtype))
        # Multiply and add separately: a fused PyTorch operation may round a tensor's last few elements differently.
        gated_change = (layer_output - layer_input).mul_(self._layer_gate)
        gated_correction = correction.float().mul_(self._correction_gate)
        return layer_input.add_(gated_change).add_(gated_correction)

    def _normed(self, states: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(states, weight.shape, weight, _REFINER_EPSILON).to(self._dtype)


class _FirstPassLayer(Layer):
    """Runs a layer that both passes share, and passes its output to the layer's refiner."""

    can_drop_rows = False  # `forward` ignores `read`, and always computes every row.

    def __init__(self, base: Layer, refiner: _Refiner, pass_embedding: Tensor | None) -> None:
        """Wrap `base` and share its weights. `pass_embedding` is added to the input of a pass's first layer only."""
        self.kernels = base.kernels
        self.mixer = base.mixer
        self._base = base
        self._refiner = refiner
        self._pass_embedding = 0 if pass_embedding is None else pass_embedding.to(base.kernels.device)

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], tables: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        # The residual stream is `residual + update`. The refiner needs the actual sums, so this method forms them
        # itself and returns an update of zero. The base layer overwrites its input, so it gets a copy.
        layer_input = residual.add_(update).add_(self._pass_embedding)
        residual, base_update = self._base.forward(layer_input.clone(), torch.zeros_like(update), cache, tables)
        layer_output = residual + base_update
        return self._finish(layer_input, layer_output), torch.zeros_like(update)

    def _finish(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        self._refiner.remember(layer_output)
        return layer_output


class _SecondPassLayer(_FirstPassLayer):
    """Runs the same layer again, and has the refiner correct its output."""

    def _finish(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        return self._refiner.refine(layer_input, layer_output)


class Lulu(Family):
    model_types = ("luluv2",)

    def open_weights(self, load_config: LoadConfig) -> Weights:
        checkpoint = load_config.checkpoint
        assert isinstance(checkpoint, FileCheckpoint)
        precision = PRECISIONS[load_config.precision]
        content = load_pickled(checkpoint.file, checkpoint.refusal)
        # With `layout_follows_tensors`, the tensors that are present, not the config, decide details such as biases.
        weights = Weights(in_memory(base_tensors(content)), precision, checkpoint.refusal, layout_follows_tensors=True)
        self._second_pass = None  # This holds the second pass's weights until `load_rest` uses them.
        if checkpoint.passes != 1:
            self._second_pass = _second_pass_weights(checkpoint, content, precision)
        return weights

    def load_rest(self, weights: Weights, pictures: object) -> None:
        """For a two-pass model, replace the N layers with N first-pass wrappers followed by N second-pass wrappers."""
        second_pass = self._second_pass
        self._second_pass = None
        if second_pass is None:
            return
        hidden_size = self.config.hidden_size
        pass_embeddings = second_pass.take("pass_embed", 2, hidden_size).float()
        layer_gates = second_pass.take("layer_gates", len(self.layers))
        first_layers: list[Layer] = []
        second_layers: list[Layer] = []
        for index, layer in enumerate(self.layers):
            refiner = _Refiner(second_pass, f"adapters.{index}", hidden_size, layer_gates[index], layer.kernels)
            first_embedding = pass_embeddings[0] if index == 0 else None
            second_embedding = pass_embeddings[1] if index == 0 else None
            first_layers.append(_FirstPassLayer(layer, refiner, first_embedding))
            second_layers.append(_SecondPassLayer(layer, refiner, second_embedding))
        second_pass.refuse_leftovers()
        self.layers = first_layers + second_layers


def _second_pass_weights(checkpoint: FileCheckpoint, content: dict[str, Any], precision: torch.dtype) -> Weights:
    """Return the second pass's weights: from the file of --pass2, or else from the checkpoint's own `content`."""
    refuse = checkpoint.refusal
    separate_file = checkpoint.options.pass2
    if not separate_file:
        sources = in_memory(_find_second_pass(content, refuse))
    elif separate_file.suffix == ".safetensors":
        sources = in_files([separate_file], refuse)
    else:
        sources = in_memory(_find_second_pass(load_pickled(separate_file, refuse), refuse))
    sources = {name: source for name, source in sources.items() if str(name).startswith(SECOND_PASS_PREFIXES)}
    return Weights(sources, precision, lambda problem: refuse(f"in its second pass, {problem}"))


def _find_second_pass(content: dict[str, Any], refuse: Refuse) -> dict[str, Any]:
    """Return the nested dict in `content` that holds the second pass's weights. There must be exactly one."""
    key_paths = list(second_passes(content))
    if len(key_paths) != 1:
        path_names = ["/".join(map(str, keys)) for keys in key_paths]
        listed = ", ".join(path_names) or "none"
        raise refuse(f"a second pass needs one dict with pass_embed and layer_gates (found: {listed}); give --pass2")
    for key in key_paths[0]:
        content = content[key]
    return content
