"""A Quazimoto checkpoint, run one sequence at a time by the model.py that the user named."""

import sys
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.weights import load_pickled
from batchrun.runtime.scheduling.step import Step, each_span, joined_spans

_HYBRID_PIECE = 256  # Its loop does not stop at EOS, so a generous limit is asked for in pieces.
_MODULE = "batchrun_owners_model"
_NOT_FOR_HYBRIDS = (
    *("top_p", "min_p", "repetition_penalty", "no_repeat_ngram", "guidance", "json_schema", "regex", "logprobs"),
    *("window", "sanitize_logits", "presence_penalty", "frequency_penalty", "logit_bias"),
)


def _is_hybrid(content: dict[str, Any]) -> bool:
    return content.get("modes") is not None or any(".attn.lin." in name for name in content["model"])


def _family_config(content: dict[str, Any], overrides: dict[str, Any] | None) -> dict[str, Any]:
    config = dict(content["family_config"]) | (overrides or {})
    if _is_hybrid(content):
        pruning = content.get("triattn") or {}
        defaults = {"morph_k_full": (content.get("morph") or {}).get("k_full", 4)}
        config["use_morphable"] = True
        if pruning or content.get("triattn_stats") is not None:
            config["use_triattention"] = True
            defaults |= {"triattn_budget": pruning.get("budget", 2048), "triattn_window": pruning.get("window", 128)}
        config |= {name: value for name, value in defaults.items() if config.get(name) is None}
    return config


def config_of(checkpoint: FileCheckpoint) -> ModelConfig:
    """From the file alone: nothing of the owner's is run."""
    content = checkpoint.content
    config = _family_config(content, checkpoint.options.model_config)
    sizes = {
        each["vocab_size"]
        for each in (content, config, checkpoint.read_json("tokenizer.json"))
        if each.get("vocab_size")
    }
    if len(sizes) != 1:
        raise checkpoint.refusal(f"it, its config and its tokenizer must agree on one vocab_size, not {sorted(sizes)}")
    if type(length := config.get("block_size") or config.get("max_position_embeddings")) is not int:
        raise checkpoint.refusal("its family_config has no block_size; give it with --model-config")
    layers = {name.split(".")[1] for name in content["model"] if name.startswith("layers.")}
    return ModelConfig(
        family="quazimoto", vocab_size=sizes.pop(), num_layers=len(layers) or 1, max_length=length, is_batched=False
    )


def check_for_hybrid(settings: Settings) -> None:
    for name in _NOT_FOR_HYBRIDS:
        if getattr(settings, name) != getattr(Settings(), name):
            problem = "a hybrid checkpoint's own decoding takes only temperature and top_k; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, name, problem)


class _Progress(NamedTuple):
    token_ids: list[int]
    past: Any  # The owner's cache after them, or what a hybrid has written in all.


class OwnersNetwork:
    """The slots hold only token ids, since the owner's cache is opaque and so cannot be shared."""

    can_share = can_run_ahead = False
    slot_bytes, state_bytes = 8, 0

    def __init__(
        self, config: ModelConfig, checkpoint: FileCheckpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self.num_logits, self.devices = device, config.vocab_size, {device: 1.0}
        self.head_kernels = PlainKernels(device, dtype)
        self.name = f"model-code {str(dtype).removeprefix('torch.')}"
        content = load_pickled(checkpoint.file, checkpoint.refusal)
        self.writes_itself = _is_hybrid(content)
        try:
            self.net = _build(checkpoint, content).to(device, dtype).eval().requires_grad_(False)
        except Exception as error:  # The owner's code can raise anything.
            raise checkpoint.refusal(f"--model-code could not load it: {one_line(error)}") from error
        self.gives_heads = False  # If so, a row holds the logits and then those of each MTP head.
        self._progress: dict[int, _Progress] = {}  # By a sequence's first slot.

    def new_cache(self, num_slots: int, num_states: int) -> Cache:
        return Cache([[torch.empty(num_slots, dtype=torch.int64)]])

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        return 0

    def logits(self, rows: Tensor) -> Tensor:
        return rows[:, : self.num_logits]

    def head_logits(self, rows: Tensor) -> Tensor:
        return rows[:, self.num_logits :].unflatten(1, (-1, self.num_logits))

    def forward(self, step: Step, cache: Cache) -> Tensor:
        tokens, read, logits = cache.layers[0][0], set(step.logit_rows.tolist()), dict[int, Tensor]()
        tokens[step.slots] = torch.tensor(step.token_ids)
        earlier, self._progress = self._progress, {}  # Every running sequence is in every step.
        spans, runs = joined_spans(step)
        for span, run in zip(each_span(spans), runs, strict=True):
            if rows := [row for row in range(span.row_start, span.row_end) if row in read]:
                slots = run.slots_before(step.positions[span.row_end - 1] + 1)
                ids, known = tokens[slots].tolist(), earlier.get(slots[0])
                known = known if known and known.token_ids == ids[:-1] and known.past is not None else None
                found, past = self._last_logits(run.origin, ids, known if len(rows) == 1 else None, len(rows))
                self._progress[slots[0]] = _Progress(ids, past)
                logits.update(zip(rows, found, strict=True))
        return torch.stack([logits[row] for row in step.logit_rows.tolist()]) if read else torch.empty(0)

    def _last_logits(self, prompt: Any, ids: list[int], known: _Progress | None, count: int) -> tuple[Tensor, Any]:
        generation = prompt.writer if prompt else None
        if generation is not None:
            written = known.past if known and generation.token_ids else []
            if len(written) <= len(ids):
                written = self._generate_hybrid(ids, generation)
            logits = torch.full((1, self.num_logits), -torch.inf, device=self._device)
            logits[0, written[len(ids)]] = 0
            return logits, written
        if self.writes_itself:
            return self.net(self._tensor(ids))[0][0, -count:], None
        if self.gives_heads:
            logits, drafts = self.net.forward_drafts(self._tensor(ids))
            return torch.cat([each[0, -count:] for each in (logits, *drafts)], 1), None
        arguments = {"past_key_values": known.past} if known else {}
        logits, *_, past = self.net(self._tensor(ids[-1:] if known else ids), use_cache=True, **arguments)
        return logits[0, -count:], past

    def _generate_hybrid(self, ids: list[int], generation: Any) -> list[int]:
        """It draws from torch's global stream, which is seeded from the request's own."""
        settings = generation.settings
        num_written = len(generation.token_ids)
        count = min(settings.max_tokens - num_written, _HYBRID_PIECE)
        temperature, top_k = (settings.temperature, settings.top_k) if settings.temperature else (1.0, 1)
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(int(generation.key[:15], 16) + num_written // _HYBRID_PIECE)
            written = self.net.generate_hybrid(self._tensor(ids), count, temperature=temperature, top_k=top_k)
        return written[0].tolist()

    def _tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self._device)


def _build(checkpoint: FileCheckpoint, content: dict[str, Any]) -> Any:
    path = checkpoint.options.model_code
    assert path is not None
    # From the source itself, which is what was hashed, and not from bytecode beside it.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.path.append(str(path.absolute().parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))

    net = module.QuazimotoLM(module.QuazimotoConfig(**_family_config(content, checkpoint.options.model_config)))
    missing, unexpected = net.load_state_dict(content["model"], strict=False)
    statistics = content.get("triattn_stats") if getattr(net, "triattn", None) is not None else None
    if missing := [name for name in missing if statistics is None or not name.startswith("triattn.")]:
        raise ValueError(f"the weight {missing[0]} is missing")
    if unexpected:
        raise ValueError(f"the network has no place for the weight {unexpected[0]}")
    if content.get("modes") is not None:
        for layer, mode in zip(net.layers, content["modes"], strict=True):
            layer.attn.mode = mode
    if statistics is not None:
        net.triattn.load_state_dict(statistics)
    return net
