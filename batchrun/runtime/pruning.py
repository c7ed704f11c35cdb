"""Prunes the KV cache with TriAttention, which drops the generated tokens with the least expected future attention.

Future queries are unknown, so each attention head's mean query before RoPE stands in for them.
`query_statistics` measures those means for `batchrun kv-stats`, and a Pruner uses them during a job.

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

# A key's score is averaged over queries that are 1, 2, 4, ..., 65536 tokens ahead.
_FUTURE_DISTANCES = 2.0 ** torch.arange(17, dtype=torch.float64)
# A statistics file has three means for each head: of the queries' real parts, imaginary parts and magnitudes.
_STATISTICS = ("q_mean_real", "q_mean_imag", "q_abs_mean")
_MIN_DEVIATION = 1e-6  # This avoids a division by zero when all keys have the same score.


def prunable(config: ModelConfig) -> DecoderConfig:
    """Return the config of a model whose KV cache can be pruned, or raise a Refusal."""
    if supports(config, Feature.KV_PRUNING) and _has_plain_attention(config):
        return config
    raise Refusal(
        "KV pruning needs a model of a tuned family, with no recurrent layer, sliding window or YaRN, "
        "and with Llama's RoPE and attention scale in every layer"
    )


def _has_plain_attention(config: DecoderConfig) -> bool:
    """Return whether every layer has Llama's attention: no sliding window or extra scaling, and the same full RoPE."""
    return (
        not any(config.windows.values())
        and config.rope_amplitude == 1
        and config.score_scale == 1
        and not (config.second_layers or config.long_rope_after or config.shared_kv or config.has_sinks)
        and 2 * len(config.rope_frequencies) == config.head_dim  # RoPE rotates all of a head's dimensions.
    )


def _head_name(layer: int, head: int) -> str:
    """Return a head's key in a statistics file."""
    return f"layer{layer:02}_head{head:02}"


@torch.inference_mode()
def query_statistics(decoder: Decoder, scheduler: Scheduler[Any], cache: KVCache) -> dict[str, Any]:
    """Run the scheduler's sequences, and return their mean queries as the content of a statistics file.

    A prefix that several sequences share is computed once, and so counts once.
    """
    config = prunable(decoder.config)
    layer_sums: list[Tensor] = []  # For each layer, the current step's sums: [statistics, heads, head_dim / 2].

    def observe(queries: Tensor, placement: Placement) -> None:
        real, imaginary = queries.float().chunk(2, -1)
        rotated = torch.complex(real, imaginary)
        unrotated = rotated * torch.complex(placement.cos, -placement.sin)[:, None]  # This undoes RoPE.
        per_token = torch.stack([unrotated.real, unrotated.imag, unrotated.abs()])  # In the order of _STATISTICS.
        layer_sums.append(per_token.sum(1).double().cpu())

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
    # The RoPE style "half" pairs dimension i with i + head_dim / 2. "sampled_heads" lists the heads that the file has.
    metadata = {"head_dim": config.head_dim, "rope_style": "half", "sampled_heads": heads, "tokens": num_tokens}
    return {"metadata": metadata, "stats": stats}


class _LayerStatistics(NamedTuple):
    """The means of one layer's queries before RoPE. Each is [KV heads, query heads per KV head, head_dim / 2]."""

    mean_real: Tensor
    mean_imaginary: Tensor
    mean_magnitude: Tensor
    is_sampled: Tensor  # [KV heads, query heads per KV head, 1]: whether the file has statistics for the head.


class Pruner:
    """Prunes generated tokens from the KV cache. Prompts are never pruned, so shared prefixes stay intact."""

    def __init__(
        self, config: DecoderConfig, path: Path, budget: int, window: int, devices: list[torch.device]
    ) -> None:
        """Read the statistics file at `path`. `devices` has each layer's device."""
        self.budget = budget  # The number of tokens that a sequence keeps, including its prompt.
        self.window = window  # The number of most recent tokens that are always kept.
        self.interval = window  # The number of tokens that are generated between two prunings.
        self._frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float64)
        means, is_sampled = _read_statistics(path, config)
        self._layers: dict[int, _LayerStatistics] = {}
        for layer, device in enumerate(devices):
            if is_sampled[layer].any():
                grouped_means = means[layer].unflatten(1, (config.num_kv_heads, -1))  # Group query heads by KV head.
                real, imaginary, magnitude = grouped_means.to(device)
                grouped_is_sampled = is_sampled[layer].view(config.num_kv_heads, -1, 1).to(device)
                self._layers[layer] = _LayerStatistics(real, imaginary, magnitude, grouped_is_sampled)

    def num_kept(self, prompt_length: int) -> int:
        """Return how many generated tokens to keep. It is at least `window`, even if the prompt fills the budget."""
        return max(self.budget - prompt_length, self.window)

    def prune(self, leaf: RadixNode, prompt_length: int, num_kept: int, cache: KVCache) -> None:
        """Choose `num_kept` generated tokens, and move their keys and values into the first slots after the prompt.

        A slot is one token's place in the KV cache. Each KV head keeps its own choice of tokens. `leaf` is the
        sequence's last node in the radix tree. All of the sequence's slots must hold computed tokens.
        """
        position = leaf.position + leaf.num_pruned + leaf.size  # The next token's position. Pruned tokens still count.
        generated_slots = leaf.slots_before(position)[prompt_length:]
        slots = upload(generated_slots, cache.layers[0][0].device)
        older_slots = slots[: -self.window]
        recent_slots = slots[-self.window :]
        scores = self.scores(cache, older_slots, position).to(slots.device, non_blocking=True)
        # Flip before the stable sort, so that the newer token wins a tie. Then map the indices back to the old order.
        flipped_ranking = scores.flip(1).argsort(dim=1, descending=True, stable=True)
        ranking = len(older_slots) - 1 - flipped_ranking
        best = ranking[:, : num_kept - self.window]
        chosen = best.sort(1).values  # The kept tokens stay in their order in the sequence.
        kept_slots = torch.cat([older_slots[chosen], recent_slots.expand(len(chosen), -1)], 1)  # [KV heads, num_kept]

        for (keys_and_values,) in cache.layers:  # Each layer has one tensor: [2, KV heads, slots, head_dim].
            sources = kept_slots.to(keys_and_values.device, non_blocking=True)
            targets = slots[:num_kept].to(keys_and_values.device, non_blocking=True)
            head_dim = keys_and_values.shape[3]
            indices = sources[None, :, :, None].expand(2, -1, -1, head_dim)  # [2, KV heads, num_kept, head_dim]
            kept = keys_and_values.gather(KV_SLOT_AXIS, indices)
            keys_and_values.index_copy_(KV_SLOT_AXIS, targets, kept)

    def scores(self, cache: KVCache, slots: Tensor, num_processed: int) -> Tensor:
        """Return the importance of the keys in `slots`, averaged over the layers: [KV heads, keys].

        `num_processed` is the length of the sequence so far, including pruned tokens.
        """
        # A score is linear in RoPE's cosines and sines, so averaging those averages the score over future positions.
        angles = (num_processed + _FUTURE_DISTANCES[:, None]) * self._frequencies
        mean_rotation = torch.stack([angles.cos().mean(0), angles.sin().mean(0)])
        first_device = next(iter(self._layers.values())).mean_real.device
        total: Any = 0
        num_layers: Any = 0  # For each KV head, the number of layers that have statistics for it.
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
    """Return one layer's scores [KV heads, keys] for `keys` [KV heads, keys, head_dim].

    Each query head's scores are standardised over the keys. A KV head then takes the maximum over its query heads.
    """
    real, imaginary, magnitude, is_sampled = statistics
    cos, sin = mean_rotation
    expected_queries = torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)
    # `spread` is mean(|q|) - |mean(q)|, which grows as queries vary in direction. The mean query cannot predict that
    # part of the attention score, so it is estimated from the key's magnitude alone.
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
