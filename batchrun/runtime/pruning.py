"""TriAttention: drops the generated keys that a head's typical future query would weigh least."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchrun.core.errors import Refusal
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.kernels.plain import Placement
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.mixers import SelfAttention
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.weights import load_pickled
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.tree import Run
from batchrun.runtime.transfers import upload

_OFFSETS = 2.0 ** torch.arange(17, dtype=torch.float64)
_FIELDS = ("q_mean_real", "q_mean_imag", "q_abs_mean")


def prunable(config: ModelConfig) -> DecoderConfig:
    if (
        not isinstance(config, DecoderConfig)
        or config.delta
        or any(config.windows.values())
        or config.rope_amplitude != 1
        or config.score_scale != 1
        or config.second_rope_layers
        or 2 * len(config.rope_frequencies) != config.head_dim
    ):
        raise Refusal(
            "KV pruning needs a model of a tuned family, with no recurrent layer, sliding window or YaRN, "
            "and with Llama's RoPE and attention scale in every layer"
        )
    return config


def _name(layer: int, head: int) -> str:
    return f"layer{layer:02}_head{head:02}"


@torch.inference_mode()
def query_statistics(decoder: Decoder, scheduler: Scheduler[Any], cache: Cache) -> dict[str, Any]:
    """The content of a statistics file, over the distinct tokens of the scheduler's sequences."""
    config, observed = prunable(decoder.config), list[Tensor]()

    def observe(queries: Tensor, placement: Placement) -> None:
        unturned = torch.complex(*queries.float().chunk(2, -1)) * torch.complex(placement.cos, -placement.sin)[:, None]
        observed.append(torch.stack([unturned.real, unturned.imag, unturned.abs()]).sum(1).double().cpu())

    for layer in decoder.layers:
        assert isinstance(layer.mixer, SelfAttention)
        layer.mixer.observer = observe
    totals, count = torch.zeros(()), 0
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        decoder.forward(step, cache)
        totals, count = totals + torch.stack(observed), count + len(step.slots)
        observed.clear()
        for sequence in ready:
            scheduler.finish(sequence)
    means, heads = (totals / count).float(), [[i, j] for i in range(config.num_layers) for j in range(config.num_heads)]
    return {
        "metadata": {"head_dim": config.head_dim, "rope_style": "half", "sampled_heads": heads, "tokens": count},
        "stats": {_name(i, j): {name: means[i, at, j].clone() for at, name in enumerate(_FIELDS)} for i, j in heads},
    }


class Pruner:
    """It works within a generation's own runs, so the prompt stays whole, and with it every shared prefix."""

    def __init__(
        self, config: DecoderConfig, path: Path, budget: int, window: int, devices: list[torch.device]
    ) -> None:
        """`devices` has each layer's."""
        self.budget, self.window, self.interval = budget, window, window
        self._frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float64)
        table, is_sampled = _read_statistics(path, config)
        grouped = config.num_kv_heads, -1
        self._layers = {
            layer: (table[layer].unflatten(1, grouped).to(device), is_sampled[layer].view(*grouped, 1).to(device))
            for layer, device in enumerate(devices)
            if is_sampled[layer].any()
        }

    def num_kept(self, prompt_length: int) -> int:
        """Of the generated tokens. The newest stay even where the prompt takes up all of the budget."""
        return max(self.budget - prompt_length, self.window)

    def prune(self, leaf: Run, prompt_length: int, num_kept: int, cache: Cache) -> None:
        """Moves the keys that stay into the first slots after the prompt. All slots must hold computed tokens."""
        position = leaf.position + leaf.num_pruned + leaf.size
        slots = upload(leaf.slots_before(position)[prompt_length:], cache.layers[0][0].device)
        older, recent = slots[: -self.window], slots[-self.window :]
        scores = self.scores(cache, older, position).to(slots.device, non_blocking=True)
        # From the newest, so that it wins a tie.
        best = len(older) - 1 - scores.flip(1).argsort(dim=1, descending=True, stable=True)
        kept = torch.cat([older[best[:, : num_kept - self.window].sort(1).values], recent.expand(len(best), -1)], 1)
        for (pairs,) in cache.layers:
            sources, targets = (each.to(pairs.device, non_blocking=True) for each in (kept, slots[:num_kept]))
            pairs.index_copy_(2, targets, pairs.gather(2, sources[None, :, :, None].expand(2, -1, -1, pairs.shape[3])))

    def scores(self, cache: Cache, slots: Tensor, num_processed: int) -> Tensor:
        """[key-value heads, keys]: standardised per query head, the best of a group, and the mean over the layers."""
        angles = (num_processed + _OFFSETS[:, None]) * self._frequencies
        turn = torch.stack([angles.cos().mean(0), angles.sin().mean(0)])
        total: Any = 0
        count: Any = 0
        for layer, ((real, imaginary, size), is_sampled) in self._layers.items():
            keys = cache.layers[layer][0][0].index_select(1, slots.to(real.device, non_blocking=True)).float()
            cos, sin = upload(turn, real.device, "float32")
            expected = torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)
            raw = expected @ keys.mT + (size - real.hypot(imaginary)) @ torch.hypot(*keys.chunk(2, -1)).mT
            standard = (raw - raw.mean(-1, keepdim=True)) / raw.std(-1, correction=0, keepdim=True).clamp(min=1e-6)
            best, has_any = standard.masked_fill(~is_sampled, -torch.inf).amax(1), is_sampled.any(1)
            home = total.device if isinstance(total, Tensor) else real.device
            total = total + torch.where(has_any, best, 0).to(home, non_blocking=True)
            count = count + has_any.to(home, non_blocking=True)
        return total / count.clamp(min=1)


def _read_statistics(path: Path, config: DecoderConfig) -> tuple[Tensor, Tensor]:
    """[layers, 3, heads, dim / 2], and which heads the file has."""

    def refuse(problem: str) -> Refusal:
        return Refusal(f"--kv-stats {path}: {problem}")

    content, shape = load_pickled(path, refuse), (config.num_layers, config.num_heads)
    table, is_sampled = torch.zeros(shape[0], 3, shape[1], config.head_dim // 2), torch.zeros(shape, dtype=torch.bool)
    try:
        metadata = content["metadata"]
        if (metadata["head_dim"], metadata.get("rope_style", "half")) != (config.head_dim, "half"):
            raise refuse(f"the model needs a head_dim of {config.head_dim} and the rope_style half")
        for layer, head in metadata["sampled_heads"]:
            table[layer, :, head] = torch.stack([content["stats"][_name(layer, head)][name] for name in _FIELDS])
            is_sampled[layer, head] = True
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise refuse(
            f"it is not a statistics file for this model ({error!r:.100}); `batchrun kv-stats` makes one"
        ) from error
    if not is_sampled.any() or not table.isfinite().all():
        raise refuse("it has no heads, or values that are not finite")
    return table, is_sampled
