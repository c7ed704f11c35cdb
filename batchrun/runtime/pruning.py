"""KV cache pruning by TriAttention: it drops the generated keys that a head's typical future query would weigh least.

`query_statistics` measures the typical queries for `batchrun kv-stats`, and a Pruner applies them during a job.
RoPE rotates pairs of a head's dimensions, so each pair is treated here as one complex number.
"""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.core.errors import Refusal
from batchrun.runtime.config import DecoderConfig, Feature, ModelConfig
from batchrun.runtime.kernels.plain import Placement
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.features import supports
from batchrun.runtime.models.mixers.attention import SelfAttention
from batchrun.runtime.models.mixers.mixer import KV_SLOT_AXIS
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.models.weights import load_pickled
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.tree import RadixNode
from batchrun.runtime.transfers import upload

_FUTURE_DISTANCES = 2.0 ** torch.arange(17, dtype=torch.float64)  # Queries are imagined 1, 2, 4, ... tokens ahead.
_STATISTICS = ("q_mean_real", "q_mean_imag", "q_abs_mean")
_MIN_DEVIATION = 1e-6


def prunable(config: ModelConfig) -> DecoderConfig:
    """Return the config of a model whose KV cache can be pruned, or raise a Refusal."""
    if supports(config, Feature.KV_PRUNING) and _has_plain_attention(config):
        return config
    raise Refusal(
        "KV pruning needs a model of a tuned family, with no recurrent layer, sliding window or YaRN, "
        "and with Llama's RoPE and attention scale in every layer"
    )


def _has_plain_attention(config: DecoderConfig) -> bool:
    return (
        not any(config.windows.values())
        and config.rope_amplitude == 1
        and config.score_scale == 1
        and not config.second_rope_layers
        and 2 * len(config.rope_frequencies) == config.head_dim
    )


def _head_name(layer: int, head: int) -> str:
    """Return a head's key in a statistics file."""
    return f"layer{layer:02}_head{head:02}"


@torch.inference_mode()
def query_statistics(decoder: Decoder, scheduler: Scheduler[Any], cache: KVCache) -> dict[str, Any]:
    """Run the scheduler's sequences, and return the content of a statistics file over their distinct tokens."""
    config = prunable(decoder.config)
    layer_sums: list[Tensor] = []  # Of the current step. Each is [statistics, heads, head_dim / 2].

    def observe(queries: Tensor, placement: Placement) -> None:
        real, imaginary = queries.float().chunk(2, -1)
        rotated = torch.complex(real, imaginary)
        unrotated = rotated * torch.complex(placement.cos, -placement.sin)[:, None]
        by_row = torch.stack([unrotated.real, unrotated.imag, unrotated.abs()])  # In the order of _STATISTICS.
        layer_sums.append(by_row.sum(1).double().cpu())

    for layer in decoder.layers:
        assert isinstance(layer.mixer, SelfAttention)
        layer.mixer.observer = observe

    totals = torch.zeros(())
    num_tokens = 0
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        decoder.forward(step, cache)
        totals = totals + torch.stack(layer_sums)
        num_tokens += len(step.slots)
        layer_sums.clear()
        for sequence in ready:
            scheduler.finish(sequence)
    return _statistics_file(config, (totals / num_tokens).float(), num_tokens)


def _statistics_file(config: DecoderConfig, means: Tensor, num_tokens: int) -> dict[str, Any]:
    """Lay out `means` [layers, statistics, heads, head_dim / 2] as a statistics file holds them."""
    heads = [[layer, head] for layer, head in product(range(config.num_layers), range(config.num_heads))]
    stats = {}
    for layer, head in heads:
        stats[_head_name(layer, head)] = {
            name: means[layer, index, head].clone() for index, name in enumerate(_STATISTICS)
        }
    metadata = {"head_dim": config.head_dim, "rope_style": "half", "sampled_heads": heads, "tokens": num_tokens}
    return {"metadata": metadata, "stats": stats}


class _LayerStatistics(NamedTuple):
    """One layer's unrotated queries. The means are [KV heads, query heads of each, head_dim / 2]."""

    mean_real: Tensor
    mean_imaginary: Tensor
    mean_magnitude: Tensor
    is_sampled: Tensor  # [KV heads, query heads of each, 1]: whether the file has the head.


class Pruner:
    """Prunes only a generation's own tokens, so the prompt stays whole, and with it every shared prefix."""

    def __init__(
        self, config: DecoderConfig, path: Path, budget: int, window: int, devices: list[torch.device]
    ) -> None:
        """Read the statistics file at `path`. `devices` has each layer's device."""
        self.budget = budget  # The tokens that a sequence keeps, with its prompt.
        self.window = window  # The newest tokens, which always stay.
        self.interval = window  # The tokens that are generated between two prunings.
        self._frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float64)
        means, is_sampled = _read_statistics(path, config)
        self._layers: dict[int, _LayerStatistics] = {}
        for layer, device in enumerate(devices):
            if is_sampled[layer].any():
                real, imaginary, magnitude = means[layer].unflatten(1, (config.num_kv_heads, -1)).to(device)
                grouped_is_sampled = is_sampled[layer].view(config.num_kv_heads, -1, 1).to(device)
                self._layers[layer] = _LayerStatistics(real, imaginary, magnitude, grouped_is_sampled)

    def num_kept(self, prompt_length: int) -> int:
        """Return how many generated tokens stay. The newest do, even where the prompt takes all of the budget."""
        return max(self.budget - prompt_length, self.window)

    def prune(self, leaf: RadixNode, prompt_length: int, num_kept: int, cache: KVCache) -> None:
        """Move the keys and values that stay into the first slots after the prompt. Each KV head has its own choice.

        All of the sequence's slots must hold computed tokens.
        """
        position = leaf.position + leaf.num_pruned + leaf.size
        generated_slots = leaf.slots_before(position)[prompt_length:]
        slots = upload(generated_slots, cache.layers[0][0].device)
        older_slots = slots[: -self.window]
        recent_slots = slots[-self.window :]
        scores = self.scores(cache, older_slots, position).to(slots.device, non_blocking=True)
        # They are sorted from the newest, so that it wins a tie.
        flipped_ranking = scores.flip(1).argsort(dim=1, descending=True, stable=True)
        ranking = len(older_slots) - 1 - flipped_ranking
        chosen = ranking[:, : num_kept - self.window].sort(1).values
        kept_slots = torch.cat([older_slots[chosen], recent_slots.expand(len(chosen), -1)], 1)  # [KV heads, num_kept]

        for (keys_and_values,) in cache.layers:
            sources = kept_slots.to(keys_and_values.device, non_blocking=True)
            targets = slots[:num_kept].to(keys_and_values.device, non_blocking=True)
            head_dim = keys_and_values.shape[3]
            indices = sources[None, :, :, None].expand(2, -1, -1, head_dim)  # [2, KV heads, num_kept, head_dim]
            kept = keys_and_values.gather(KV_SLOT_AXIS, indices)
            keys_and_values.index_copy_(KV_SLOT_AXIS, targets, kept)

    def scores(self, cache: KVCache, slots: Tensor, num_processed: int) -> Tensor:
        """Return how much the keys in `slots` matter, as the mean over the layers: [KV heads, keys]."""
        angles = (num_processed + _FUTURE_DISTANCES[:, None]) * self._frequencies
        mean_rotation = torch.stack([angles.cos().mean(0), angles.sin().mean(0)])
        first_device = next(iter(self._layers.values())).mean_real.device
        total: Any = 0
        num_layers: Any = 0  # For each KV head, the layers that have statistics for it.
        for layer, statistics in self._layers.items():
            device = statistics.mean_real.device
            (keys_and_values,) = cache.layers[layer]
            all_keys = keys_and_values[0]
            keys = all_keys.index_select(1, slots.to(device, non_blocking=True)).float()
            layer_scores = _layer_scores(statistics, keys, upload(mean_rotation, device, "float32"))
            is_scored = statistics.is_sampled.any(1)
            total = total + torch.where(is_scored, layer_scores, 0).to(first_device, non_blocking=True)
            num_layers = num_layers + is_scored.to(first_device, non_blocking=True)
        return total / num_layers.clamp(min=1)


def _layer_scores(statistics: _LayerStatistics, keys: Tensor, mean_rotation: Tensor) -> Tensor:
    """Score `keys` [KV heads, keys, head_dim]: standardised for each query head, and then the best of each group."""
    real, imaginary, magnitude, is_sampled = statistics
    cos, sin = mean_rotation
    expected_queries = torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)
    # As far as queries stray from their mean, only a key's magnitude can tell.
    spread = magnitude - real.hypot(imaginary)
    key_magnitudes = torch.hypot(*keys.chunk(2, -1))
    raw = expected_queries @ keys.mT + spread @ key_magnitudes.mT
    deviation = raw.std(-1, correction=0, keepdim=True).clamp(min=_MIN_DEVIATION)
    standardised = (raw - raw.mean(-1, keepdim=True)) / deviation
    return standardised.masked_fill(~is_sampled, -torch.inf).amax(1)


def _read_statistics(path: Path, config: DecoderConfig) -> tuple[Tensor, Tensor]:
    """Return the means [layers, statistics, heads, head_dim / 2], and which heads the file has: [layers, heads]."""

    def refuse(problem: str) -> Refusal:
        return Refusal(f"--kv-stats {path}: {problem}")

    content = load_pickled(path, refuse)
    means = torch.zeros(config.num_layers, len(_STATISTICS), config.num_heads, config.head_dim // 2)
    is_sampled = torch.zeros(config.num_layers, config.num_heads, dtype=torch.bool)
    try:
        metadata = content["metadata"]
        if metadata["head_dim"] != config.head_dim or metadata.get("rope_style", "half") != "half":
            raise refuse(f"the model needs a head_dim of {config.head_dim} and the rope_style half")
        for layer, head in metadata["sampled_heads"]:
            stored = content["stats"][_head_name(layer, head)]
            means[layer, :, head] = torch.stack([stored[name] for name in _STATISTICS])
            is_sampled[layer, head] = True
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        problem = f"it is not a statistics file for this model ({error!r:.100})"
        raise refuse(f"{problem}; `batchrun kv-stats` makes one") from error
    if not is_sampled.any() or not means.isfinite().all():
        raise refuse("it has no heads, or values that are not finite")
    return means, is_sampled
