"""LULUV2. Its second pass runs the same layers again, each one gated, and nudged by what it gave in the first."""

from functools import reduce
from operator import getitem

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.checkpoints.outline import second_passes
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import Layer, ReadRows
from batchrun.runtime.models.families.family import Family
from batchrun.runtime.models.mixers import StepTables
from batchrun.runtime.models.single_file.lulu import SECOND_PASS, base_tensors
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_files, in_memory, load_pickled

_EPSILON = 1e-6  # Whatever the config says.


class _Adapter:
    def __init__(self, weights: Weights, prefix: str, hidden: int, layer_gate: Tensor, kernels: PlainKernels) -> None:
        def wide(name: str, *shape: int) -> Tensor:
            return weights.take(f"{prefix}.{name}", *shape).to(kernels.device, torch.float32)

        rank, self._dtype = weights.outputs_of(f"{prefix}.down"), kernels.dtype
        self._sigmoid = kernels.sigmoid
        self._norms = wide("x_norm.weight", hidden), wide("cond_norm.weight", hidden)
        halves = wide("down.weight", rank, 2 * hidden).to(kernels.dtype).chunk(2, 1)
        self._downs = [kernels.linear(half.contiguous(), None) for half in halves]
        self._up = kernels.linear(wide("up.weight", hidden, rank).to(kernels.dtype), None)
        self._gate, self._layer_gate = wide("gate").sigmoid().item(), layer_gate.float().sigmoid().item()

    def note(self, first_pass: Tensor) -> None:
        self._condition = self._half(1, first_pass)

    def refined(self, entering: Tensor, leaving: Tensor) -> Tensor:
        inner = self._half(0, entering) + self._condition
        nudge = self._up((inner * self._sigmoid(inner.float())).to(self._dtype))
        del self._condition
        # A fused operation of PyTorch's may round a tensor's last few values differently.
        return entering.add_((leaving - entering).mul_(self._layer_gate)).add_(nudge.float().mul_(self._gate))

    def _half(self, which: int, state: Tensor) -> Tensor:
        norm = self._norms[which]
        return self._downs[which](F.rms_norm(state, norm.shape, norm, _EPSILON).to(self._dtype))


class _FirstPass(Layer):
    can_drop_rows = False

    def __init__(self, base: Layer, adapter: _Adapter, start: Tensor | None = None) -> None:
        """`start` is added to what enters it."""
        self.kernels, self.mixer, self._base, self._adapter = base.kernels, base.mixer, base, adapter
        self._start = 0 if start is None else start.to(base.kernels.device)

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], at: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        entering = residual.add_(update).add_(self._start)
        leaving = torch.add(*self._base.forward(entering.clone(), torch.zeros_like(update), cache, at))
        return self._after(entering, leaving), torch.zeros_like(update)

    def _after(self, entering: Tensor, leaving: Tensor) -> Tensor:
        self._adapter.note(leaving)
        return leaving


class _SecondPass(_FirstPass):
    def _after(self, entering: Tensor, leaving: Tensor) -> Tensor:
        return self._adapter.refined(entering, leaving)


class Lulu(Family):
    model_types = ("luluv2",)

    def open_weights(self, load_config: LoadConfig) -> Weights:
        assert isinstance(load_config.checkpoint, FileCheckpoint)
        base, self._second_pass = _weights(load_config.checkpoint, PRECISIONS[load_config.precision])
        return base

    def load_rest(self, weights: Weights, pictures: object) -> None:
        second, self._second_pass, hidden = self._second_pass, None, self.config.hidden_size
        if second:
            starts, gates = second.take("pass_embed", 2, hidden).float(), second.take("layer_gates", len(self.layers))
            pairs = [
                (x, _Adapter(second, f"adapters.{i}", hidden, gates[i], x.kernels)) for i, x in enumerate(self.layers)
            ]
            second.refuse_leftovers()
            self.layers = [
                kind(*pair, None if index else start)
                for kind, start in zip((_FirstPass, _SecondPass), starts, strict=True)
                for index, pair in enumerate(pairs)
            ]


def _weights(checkpoint: FileCheckpoint, precision: torch.dtype) -> tuple[Weights, Weights | None]:
    refuse, separate = checkpoint.refusal, checkpoint.options.pass2
    content = load_pickled(checkpoint.file, refuse)
    base = Weights(in_memory(base_tensors(content)), precision, refuse, is_free_form=True)
    if checkpoint.passes == 1:
        return base, None
    if separate and separate.suffix == ".safetensors":
        sources = in_files([separate], refuse)
    else:
        content = load_pickled(separate, refuse) if separate else content
        places = list(second_passes(content))
        if len(places) != 1:
            found = ", ".join("/".join(map(str, place)) for place in places) or "none"
            raise refuse(f"a second pass needs one dict with pass_embed and layer_gates (found: {found}); give --pass2")
        sources = in_memory(reduce(getitem, places[0], content))
    own = {name: source for name, source in sources.items() if str(name).startswith(SECOND_PASS)}
    return base, Weights(own, precision, lambda problem: refuse(f"in its second pass, {problem}"))
