"""Runs a Quazimoto checkpoint, one sequence at a time, with the model.py that the user gave as --model-code.

"The owner's code" is that file, which comes from the model's author. A "hybrid" checkpoint mixes kinds of attention,
and can generate only through the decoding loop in that file. MTP stands for multi-token prediction, whose extra heads
draft tokens for speculative decoding. A step is one forward pass, and a slot is one token's place in batchrun's cache.
"""

import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import Feature, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.models.weights import load_pickled
from batchrun.runtime.scheduling.step import Step, joined_spans, span_list

# A hybrid's loop does not stop at EOS. To limit the waste when max_tokens is large, it generates this many at a time.
_HYBRID_CHUNK_TOKENS = 256
_SEED_DIGITS = 15  # The number of hex digits taken from a request's random key. These 60 bits fit in a torch seed.
_MODULE_NAME = "batchrun_owners_model"
_SETTINGS_HYBRIDS_IGNORE = (
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram",
    "guidance",
    "json_schema",
    "regex",
    "logprobs",
    "window",
    "sanitize_logits",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
)


def _is_hybrid(content: dict[str, Any]) -> bool:
    """Return whether the checkpoint lists each layer's attention mode, or has any `attn.lin` weights."""
    return content.get("modes") is not None or any(".attn.lin." in name for name in content["model"])


def _family_config(content: dict[str, Any], overrides: dict[str, Any] | None) -> dict[str, Any]:
    """Return the arguments of the owner's config class. A hybrid stores some of them elsewhere in its file."""
    config = dict(content["family_config"]) | (overrides or {})
    if not _is_hybrid(content):
        return config
    config["use_morphable"] = True
    morph = content.get("morph") or {}
    defaults = {"morph_k_full": morph.get("k_full", 4)}
    pruning = content.get("triattn") or {}
    if pruning or content.get("triattn_stats") is not None:
        config["use_triattention"] = True
        defaults["triattn_budget"] = pruning.get("budget", 2048)
        defaults["triattn_window"] = pruning.get("window", 128)
    unset_options = {name: value for name, value in defaults.items() if config.get(name) is None}
    return config | unset_options


def config_of(checkpoint: FileCheckpoint) -> ModelConfig:
    """Return the model's config from its files alone. None of the owner's code is run."""
    content = checkpoint.content
    config = _family_config(content, checkpoint.options.model_config)
    sources = (content, config, checkpoint.read_json("tokenizer.json"))
    vocab_sizes = {source["vocab_size"] for source in sources if source.get("vocab_size")}
    if len(vocab_sizes) != 1:
        raise checkpoint.refusal(
            f"it, its config and its tokenizer must agree on one vocab_size, not {sorted(vocab_sizes)}"
        )
    max_length = config.get("block_size") or config.get("max_position_embeddings")
    if type(max_length) is not int:
        raise checkpoint.refusal("its family_config has no block_size; give it with --model-config")
    layer_numbers = {name.split(".")[1] for name in content["model"] if name.startswith("layers.")}
    return ModelConfig(
        family="quazimoto",
        vocab_size=vocab_sizes.pop(),
        num_layers=len(layer_numbers) or 1,
        max_length=max_length,
        is_batched=False,
    )


def check_for_hybrid(settings: Settings) -> None:
    """Raise RowError if a request has a setting that a hybrid's own decoding loop would ignore."""
    defaults = Settings()
    for name in _SETTINGS_HYBRIDS_IGNORE:
        if getattr(settings, name) != getattr(defaults, name):
            problem = "a hybrid checkpoint's own decoding takes only temperature and top_k; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, name, problem)


class _Progress(NamedTuple):
    """A sequence's state after the previous step."""

    token_ids: list[int]
    past: Any  # The owner's cache after those tokens, or for a hybrid, the token ids that its loop last returned.


class ModelCodeNetwork:
    """A Network (see `models/network.py`) that calls the owner's code.

    The owner's KV cache is opaque, so sequences cannot share it, and batchrun's cache holds only token ids.
    """

    features: frozenset[Feature] = frozenset()
    can_share = False
    can_run_ahead = False
    slot_bytes = torch.int64.itemsize
    state_bytes = 0

    def __init__(
        self, config: ModelConfig, checkpoint: FileCheckpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device = device
        self.devices = {device: 1.0}
        self.num_logits = config.vocab_size
        self.layer_kernels: list[PlainKernels] = []
        self.head_kernels = PlainKernels(device, dtype)
        self.name = f"model-code {str(dtype).removeprefix('torch.')}"
        content = load_pickled(checkpoint.file, checkpoint.refusal)
        self.has_own_decoding_loop = _is_hybrid(content)
        try:
            self.net = _build(checkpoint, content).to(device, dtype).eval().requires_grad_(False)
        except Exception as error:  # The owner's code can raise anything.
            raise checkpoint.refusal(f"--model-code could not load it: {one_line(error)}") from error
        # The drafter sets this. While it is true, each output row has the logits followed by those of each MTP head.
        self.gives_heads = False
        self._progress: dict[int, _Progress] = {}  # The key is the slot of a sequence's first token.

    def new_cache(self, num_slots: int, num_states: int) -> KVCache:
        return KVCache([[torch.empty(num_slots, dtype=torch.int64)]])

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        return 0

    def logits(self, rows: Tensor) -> Tensor:
        return rows[:, : self.num_logits]

    def head_logits(self, rows: Tensor) -> Tensor:
        """Return the logits of the MTP heads: [rows, heads, num_logits]."""
        return rows[:, self.num_logits :].unflatten(1, (-1, self.num_logits))

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        tokens = cache.layers[0][0]
        tokens[step.slots] = torch.tensor(step.token_ids)
        previous = self._progress
        self._progress = {}  # Every running sequence is in every step, so one that is absent now has ended.
        logit_rows = set(step.logit_rows.tolist())
        logits_by_row: dict[int, Tensor] = {}
        # Each span is the rows of one sequence. Its node in the prefix tree gives the slots of the earlier tokens.
        spans, nodes = joined_spans(step)
        for span, node in zip(span_list(spans), nodes, strict=True):
            rows = [row for row in range(span.row_start, span.row_end) if row in logit_rows]
            if not rows:
                continue
            length = step.positions[span.row_end - 1] + 1
            slots = node.slots_before(length)
            token_ids = tokens[slots].tolist()
            progress = previous.get(slots[0])
            past = None
            # The saved state is usable only if the sequence has grown by exactly one token.
            if progress and len(rows) == 1 and progress.token_ids == token_ids[:-1]:
                past = progress.past

            # `origin` is the prompt. Its `writer` is the request's Generation, and is set only for a hybrid.
            generation = node.origin.writer if node.origin else None
            if generation is None:
                logits, past = self._last_logits(token_ids, past, len(rows))
            else:
                logits, past = self._replay_hybrid(token_ids, past, generation)
            self._progress[slots[0]] = _Progress(token_ids, past)
            logits_by_row.update(zip(rows, logits, strict=True))
        if not logit_rows:
            return torch.empty(0)
        return torch.stack([logits_by_row[row] for row in step.logit_rows.tolist()])

    def _last_logits(self, token_ids: list[int], past: Any, count: int) -> tuple[Tensor, Any]:
        """Return the logits of the last `count` tokens, and the owner's cache if it gives one.

        `past` is that cache for all but the last token, or None.
        """
        if self.has_own_decoding_loop:
            logits = self.net(self._batch_of(token_ids))[0]
            return logits[0, -count:], None
        if self.gives_heads:
            logits, head_logits = self.net.forward_drafts(self._batch_of(token_ids))
            last_rows = [part[0, -count:] for part in (logits, *head_logits)]
            return torch.cat(last_rows, 1), None
        if past is None:
            logits, *_, past = self.net(self._batch_of(token_ids), use_cache=True)
        else:
            logits, *_, past = self.net(self._batch_of(token_ids[-1:]), use_cache=True, past_key_values=past)
        return logits[0, -count:], past

    def _replay_hybrid(self, token_ids: list[int], past: Any, generation: Any) -> tuple[Tensor, list[int]]:
        """Return logits that force the token that a hybrid's loop chose next, and all the ids that the loop returned.

        Those ids start with `token_ids` and run ahead of them. They come back as `past` in the next step, and the loop
        is called again only when they are used up.
        """
        all_ids = past if past is not None and generation.token_ids else []
        if len(all_ids) <= len(token_ids):
            all_ids = self._generate_hybrid(token_ids, generation)
        logits = torch.full((1, self.num_logits), -torch.inf, device=self._device)
        logits[0, all_ids[len(token_ids)]] = 0
        return logits, all_ids

    def _generate_hybrid(self, token_ids: list[int], generation: Any) -> list[int]:
        """Return `token_ids` followed by one more chunk of tokens from the hybrid's loop."""
        settings = generation.settings
        num_generated = len(generation.token_ids)
        count = min(settings.max_tokens - num_generated, _HYBRID_CHUNK_TOKENS)
        sampling = {"temperature": 1.0, "top_k": 1}  # This is greedy.
        if settings.temperature:
            sampling = {"temperature": settings.temperature, "top_k": settings.top_k}
        # The loop samples from torch's global generator, so seed that for this chunk and restore it afterwards.
        request_seed = int(generation.key[:_SEED_DIGITS], 16)
        chunk_number = num_generated // _HYBRID_CHUNK_TOKENS
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.manual_seed(request_seed + chunk_number)
            all_ids = self.net.generate_hybrid(self._batch_of(token_ids), count, **sampling)
        return all_ids[0].tolist()

    def _batch_of(self, token_ids: list[int]) -> Tensor:
        return torch.tensor([token_ids], device=self._device)


def _import_source(path: Path) -> types.ModuleType:
    """Import the owner's file from source. The model identity hashes the source, so cached bytecode is not used."""
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    sys.modules[_MODULE_NAME] = module
    sys.path.append(str(path.absolute().parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _build(checkpoint: FileCheckpoint, content: dict[str, Any]) -> Any:
    """Return the owner's network with its weights. Raise ValueError if any is missing or left over."""
    assert checkpoint.options.model_code is not None
    module = _import_source(checkpoint.options.model_code)
    config = module.QuazimotoConfig(**_family_config(content, checkpoint.options.model_config))
    net = module.QuazimotoLM(config)
    missing, unexpected = net.load_state_dict(content["model"], strict=False)
    statistics = content.get("triattn_stats") if getattr(net, "triattn", None) is not None else None
    if statistics is not None:  # The statistics are stored apart from the weights, and are loaded below.
        missing = [name for name in missing if not name.startswith("triattn.")]
    if missing:
        raise ValueError(f"the weight {missing[0]} is missing")
    if unexpected:
        raise ValueError(f"the network has no place for the weight {unexpected[0]}")
    if content.get("modes") is not None:
        for layer, mode in zip(net.layers, content["modes"], strict=True):
            layer.attn.mode = mode
    if statistics is not None:
        net.triattn.load_state_dict(statistics)
    return net
