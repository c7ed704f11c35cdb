"""Trains multi-token prediction (MTP) or Medusa draft heads for speculative decoding, on a frozen model's own output.

From the hidden state at position i, the model's LM head predicts token i + 1. Draft head 0 predicts token i + 2, draft
head 1 predicts token i + 3, and so on. `fitting.py` implements the `train-heads` command on top of this.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.core.errors import Refusal
from batchrun.runtime.config import Feature
from batchrun.runtime.engine import Engine
from batchrun.runtime.models.decoder import Decoder, decoder_supporting
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.speculation.heads import TOKEN_IDS, head_matrix

_BATCH_SIZE = 256
_LEARNING_RATE = 2.0  # The actual learning rate is this divided by the hidden size.
_WEIGHT_DECAY = 0.1
_WARMUP_STEPS = 10
_HOLD_OUT_EVERY = 20  # Every 20th request is held out of training, to measure accuracy.
_NO_TARGET = -100  # This pads the targets that lie past the end of a text. The loss ignores it.


class Examples(NamedTuple):
    """The training data, with one example for each position of the generated texts."""

    states: Tensor  # [positions, hidden]
    targets: Tensor  # [positions, heads]
    is_held_out: Tensor  # [positions]


class _Text(NamedTuple):
    """One generation to learn from."""

    prompt: Prompt
    token_ids: list[int]
    is_held_out: bool


def trainable_decoder(engine: Engine) -> Decoder:
    """Return the engine's model, or raise a Refusal if draft heads cannot be trained on it."""
    decoder = decoder_supporting(engine.network, Feature.DRAFT_HEAD_TRAINING)
    if decoder is None:
        raise Refusal("heads need a model of a tuned family, without recurrent layers")
    return decoder


@torch.inference_mode()
def collect(engine: Engine, requests: Iterable[tuple[Prompt, list[list[int]]]], num_heads: int) -> Examples:
    """Run the model over texts that it generated, and collect the hidden states and each head's target tokens.

    Each request is a prompt, and the token ids of each sample that was generated for it.
    """
    decoder = trainable_decoder(engine)
    scheduler: Scheduler[Any] = engine.scheduler.emptied()  # This is a new scheduler for the engine's KV cache.
    texts = _texts_of(requests)
    states = []
    targets = []
    is_held_out = []
    while True:
        _refill_scheduler(scheduler, texts, engine)
        if scheduler.is_idle:
            break
        step, ready = scheduler.schedule()
        states.append(decoder.forward(step, engine.cache))
        for sequence in ready:  # These sequences reached their last token in this step.
            text = sequence.task  # This is the `_Text` that was passed to `scheduler.add`.
            # The LM head predicts generated token j, so the heads' targets are the `num_heads` tokens after j.
            later_tokens = torch.tensor(text.token_ids[1:] + [_NO_TARGET] * (num_heads - 1))
            targets.append(later_tokens.unfold(dimension=0, size=num_heads, step=1))
            is_held_out += [text.is_held_out] * sequence.num_read
            scheduler.finish(sequence)
    if all(is_held_out):  # This is also true if there are no examples at all.
        raise Refusal("the results hold no generation of two tokens or more to learn from")

    device = decoder.head_kernels.device
    return Examples(
        states=torch.cat([rows for rows in states if len(rows)]),
        targets=torch.cat(targets).to(device),
        is_held_out=torch.tensor(is_held_out, device=device),
    )


def _texts_of(requests: Iterable[tuple[Prompt, list[list[int]]]]) -> Iterator[_Text]:
    for number, (prompt, texts) in enumerate(requests, 1):
        for token_ids in texts:
            yield _Text(prompt, token_ids, is_held_out=number % _HOLD_OUT_EVERY == 0)


def _refill_scheduler(scheduler: Scheduler[Any], texts: Iterator[_Text], engine: Engine) -> None:
    """Add texts until two steps' worth of tokens are waiting."""
    for text in texts:
        # `marked` joins the prompt and the generated tokens, and sets the engine's adapter and image flags in the ids.
        # The last two tokens are not fed in, since no draft head would have a target at their positions.
        token_ids = engine.branches.marked(text.prompt, text.token_ids[:-2])
        if len(text.token_ids) > 1 and len(token_ids) <= scheduler.cache.slots.capacity:
            # `num_read` is the number of final positions whose hidden states are returned.
            scheduler.add(text, token_ids, origin=text.prompt, num_read=len(text.token_ids) - 1)
        if scheduler.num_waiting_tokens > 2 * scheduler.step_tokens:
            return


class _DraftHeads:
    """The trainable heads. Each adds a learned residual to the hidden state, and then applies the frozen LM head.

    Only the LM head's rows for `token_ids` are used, so the draft heads predict within that reduced vocabulary.
    """

    def __init__(self, decoder: Decoder, kind: str, examples: Examples, token_ids: Tensor) -> None:
        self._is_mtp = kind == "mtp"
        self.token_ids = token_ids
        model_weight, model_bias = head_matrix(decoder)
        self._model_weight = model_weight[token_ids]
        self._model_bias = model_bias[token_ids]
        hidden_size = examples.states.shape[1]
        num_heads = examples.targets.shape[1]
        device = examples.states.device
        self.weight = torch.zeros(num_heads, hidden_size, hidden_size, device=device, requires_grad=True)
        self.bias = torch.zeros(num_heads, 1, hidden_size, device=device, requires_grad=True)

    def logits(self, states: Tensor) -> Tensor:
        """Return logits of shape [heads, positions, len(token_ids)] for `states` of shape [positions, hidden]."""
        change = states @ self.weight.to(states).mT
        if not self._is_mtp:
            change = F.silu(change + self.bias.to(states))
        return F.linear(states + change, self._model_weight, self._model_bias)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save, under the names that MTP or Medusa checkpoints use."""
        if self._is_mtp:
            stacked = {"mtp_heads.{}.proj.weight": self.weight}
        else:
            stacked = {"{}.0.linear.weight": self.weight, "{}.0.linear.bias": self.bias[:, 0]}
        tensors = {}
        for pattern, stacked_tensor in stacked.items():
            for head, tensor in enumerate(stacked_tensor):
                tensors[pattern.format(head)] = tensor.detach().cpu().clone()
        tensors[TOKEN_IDS] = self.token_ids.cpu()
        return tensors


def fit(
    decoder: Decoder, examples: Examples, kind: str, epochs: int, say: Callable[[str], None]
) -> tuple[dict[str, Tensor], list[float | None]]:
    """Train the heads. Return their tensors by name, and each head's top-1 accuracy on the held-out requests."""
    # Tensors created in inference mode cannot be used with autograd, but their clones can.
    examples = Examples(*(tensor.clone() for tensor in examples))
    # Restrict the heads' vocabulary to the tokens that occur as training targets.
    token_ids = examples.targets[~examples.is_held_out].unique()
    token_ids = token_ids[token_ids >= 0]  # Drop _NO_TARGET.
    heads = _DraftHeads(decoder, kind, examples, token_ids)
    _train(heads, examples, epochs, say)
    return heads.tensors(), _held_out_accuracies(heads, examples)


def _train(heads: _DraftHeads, examples: Examples, epochs: int, say: Callable[[str], None]) -> None:
    states, targets, is_held_out = examples
    # A label is the target token's index in the heads' reduced vocabulary, which is sorted.
    target_indices = torch.searchsorted(heads.token_ids, targets.contiguous())
    labels = torch.where(targets >= 0, target_indices, _NO_TARGET)
    training_rows = (~is_held_out).nonzero()[:, 0]
    num_steps = epochs * math.ceil(len(training_rows) / _BATCH_SIZE)

    def warm_up_and_decay(step: int) -> float:
        return min((step + 1) / _WARMUP_STEPS, 1 - step / num_steps)

    learning_rate = _LEARNING_RATE / states.shape[1]
    optimiser = torch.optim.AdamW([heads.weight, heads.bias], learning_rate, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, warm_up_and_decay)
    generator = torch.Generator().manual_seed(0)
    for epoch in range(epochs):
        losses = []
        shuffled_rows = training_rows[torch.randperm(len(training_rows), generator=generator)]
        for rows in shuffled_rows.split(_BATCH_SIZE):
            logits = heads.logits(states[rows]).flatten(0, 1)  # [heads * rows, token_ids]
            batch_labels = labels[rows].T.flatten()  # [heads * rows]
            loss = F.cross_entropy(logits.float(), batch_labels, ignore_index=_NO_TARGET)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            losses.append(loss.item())
        say(f"epoch {epoch + 1} of {epochs}: loss {sum(losses) / len(losses):.3f}")


@torch.no_grad()
def _held_out_accuracies(heads: _DraftHeads, examples: Examples) -> list[float | None]:
    """Return each head's accuracy, or None for one that has no held-out target."""
    states, targets, is_held_out = examples
    num_correct = torch.zeros(targets.shape[1], device=states.device)
    for rows in is_held_out.nonzero()[:, 0].split(_BATCH_SIZE):
        predictions = heads.token_ids[heads.logits(states[rows]).argmax(-1)]
        num_correct += (predictions == targets[rows].T).sum(1)
    totals = (targets[is_held_out] >= 0).sum(0).tolist()
    return [correct / total if total else None for correct, total in zip(num_correct.tolist(), totals, strict=True)]
