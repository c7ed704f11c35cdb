"""Fits MTP or Medusa heads on a frozen model, from texts that it wrote."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.core.errors import Refusal
from batchrun.runtime.engine import Engine
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.speculation.heads import TOKEN_IDS, head_matrix

_BATCH = 256
_LEARNING_RATE = 2.0  # Over the hidden size.
_HELD_OUT = 20  # One request in this many.
_NO_TARGET = -100


class Examples(NamedTuple):
    states: Tensor  # [positions, hidden]
    targets: Tensor  # [positions, heads]
    is_held_out: Tensor


@torch.inference_mode()
def collect(engine: Engine, requests: Iterable[tuple[Prompt, list[list[int]]]], num_heads: int) -> Examples:
    """Each request is a prompt and the texts that were written after it."""
    network = engine.network
    pending = ((number, prompt, text) for number, (prompt, texts) in enumerate(requests) for text in texts)
    scheduler: Scheduler[Any] = engine.scheduler.emptied()
    if not isinstance(network, Decoder) or network.state_bytes:
        raise Refusal("heads need a model of a tuned family, without recurrent layers")
    states, targets, is_held_out = [], [], []
    while True:
        for number, prompt, written in pending:
            ids = engine.branches.marked(prompt, written[:-2])
            if len(written) > 1 and len(ids) <= scheduler.cache.slots.capacity:
                scheduler.add((number, written), ids, 0, prompt, num_read=len(written) - 1)
            if scheduler.num_waiting_tokens > 2 * scheduler.step_tokens:
                break
        if scheduler.is_idle:
            break
        step, ready = scheduler.schedule()
        states.append(network.forward(step, engine.cache))
        for sequence in ready:
            number, written = sequence.task
            targets.append(torch.tensor(written[1:] + [_NO_TARGET] * (num_heads - 1)).unfold(0, num_heads, 1))
            is_held_out += [number % _HELD_OUT == _HELD_OUT - 1] * sequence.num_read
            scheduler.finish(sequence)
    if all(is_held_out):
        raise Refusal("the results hold no generation of two tokens or more to learn from")
    device = network.head_kernels.device
    joined = torch.cat([each for each in states if len(each)])
    return Examples(joined, torch.cat(targets).to(device), torch.tensor(is_held_out, device=device))


def fit(
    decoder: Decoder, examples: Examples, kind: str, epochs: int, say: Callable[[str], None]
) -> tuple[dict[str, Tensor], list[float | None]]:
    """The heads' tensors by name, and each head's share of right first guesses on the held-out requests."""
    states, targets, is_held_out = (each.clone() for each in examples)
    hidden, num_heads, generator = states.shape[1], targets.shape[1], torch.Generator().manual_seed(0)
    known = targets[~is_held_out].unique()
    known = known[known >= 0]
    table, offsets = (each[known] for each in head_matrix(decoder))
    weight = torch.zeros(num_heads, hidden, hidden, device=states.device, requires_grad=True)
    bias = torch.zeros(num_heads, 1, hidden, device=states.device, requires_grad=True)

    def shifted(some: Tensor) -> Tensor:
        change = some @ weight.to(some).mT
        return some + (change if kind == "mtp" else F.silu(change + bias.to(some)))

    places = torch.where(targets >= 0, torch.searchsorted(known, targets.contiguous()), _NO_TARGET)
    training = (~is_held_out).nonzero()[:, 0]
    optimiser = torch.optim.AdamW([weight, bias], _LEARNING_RATE / hidden, weight_decay=0.1)
    steps = epochs * -(-len(training) // _BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 10, 1 - step / steps))
    for epoch in range(epochs):
        losses = []
        for rows in training[torch.randperm(len(training), generator=generator)].split(_BATCH):
            logits = F.linear(shifted(states[rows]), table, offsets)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), places[rows].T.flatten(), ignore_index=_NO_TARGET)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            losses.append(loss.item())
        say(f"epoch {epoch + 1} of {epochs}: loss {sum(losses) / len(losses):.3f}")

    with torch.no_grad():
        right = torch.zeros(num_heads, device=states.device)
        for rows in is_held_out.nonzero()[:, 0].split(_BATCH):
            right += (known[F.linear(shifted(states[rows]), table, offsets).argmax(-1)] == targets[rows].T).sum(1)
    counts = (targets[is_held_out] >= 0).sum(0).tolist()
    names = (
        {"mtp_heads.{}.proj.weight": weight}
        if kind == "mtp"
        else {"{}.0.linear.weight": weight, "{}.0.linear.bias": bias[:, 0]}
    )
    tensors = {name.format(k): each[k].detach().cpu().clone() for name, each in names.items() for k in range(num_heads)}
    accuracies = [hits / count if count else None for hits, count in zip(right.tolist(), counts, strict=True)]
    return tensors | {TOKEN_IDS: known.cpu()}, accuracies
