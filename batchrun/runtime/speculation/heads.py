"""MTP and Medusa heads: from the state that gave the newest token, head k guesses the token k + 1 after that."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.single_file.owners_code import OwnersNetwork
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft

WIDTH = 10  # The tokens that are considered at each place.
TOKEN_IDS = "token_ids"

HeadLogits = Callable[[Tensor], Tensor]  # [rows, hidden] -> [rows, heads, vocabulary]


def best_guesses(logits: Tensor, count: int) -> tuple[list[Any], list[Any]]:
    """Tokens and their probabilities, along the last dimension."""
    top = logits.float().softmax(-1).nan_to_num_().topk(min(count, logits.shape[-1]))
    return top.indices.tolist(), top.values.tolist()


class Heads:
    slot_bytes = 0

    def __init__(self, logits: HeadLogits, token_ids: list[int] | None = None, width: int = WIDTH) -> None:
        """`token_ids` are those that the logits stand for, if not all."""
        self._logits, self._token_ids, self._width = logits, token_ids, width

    def start(self, num_slots: int, cache: Any) -> None:
        pass

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        if not (states := [each.state for each in drafts.values() if each.state is not None]):
            return
        guesses, ready = best_guesses(self._logits(torch.stack(states)), self._width), drafts.values()
        for draft, tokens, claims in zip((each for each in ready if each.state is not None), *guesses, strict=True):
            if self._token_ids:
                tokens = [[self._token_ids[index] for index in head] for head in tokens]
            level = [ROOT]
            for head in zip(tokens, claims, strict=True):
                offered = (draft.offer(parent, *guess) for parent in level for guess in zip(*head, strict=True))
                level = draft.likeliest([node for node in offered if node is not None], draft.size)


class OwnersHeads(Heads):
    """The owner's code gives drafts only from a pass without its cache, so it is asked for them only when needed."""

    def __init__(self, network: OwnersNetwork) -> None:
        super().__init__(network.head_logits, width=1)  # It takes one sequence, so a tree must be a chain.
        self._network = network

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        had_heads, self._network.gives_heads = self._network.gives_heads, bool(drafts)
        if had_heads:
            super().fill(drafts)


def head_matrix(target: Decoder) -> tuple[Tensor, Tensor]:
    """The weights and the bias of the target's head, whatever form they are held in."""
    kernels, hidden = target.head_kernels, target.config.hidden_size
    logits = target.vocabulary.head(torch.eye(hidden + 1, hidden, device=kernels.device, dtype=kernels.dtype))
    return (logits[:-1] - logits[-1]).T.contiguous(), logits[-1].clone()


def load_heads(kind: str, weights: Weights, target: Decoder) -> Heads:
    """Ours list the tokens that they learned. Multiplying only those spares most of a guess's cost."""
    token_ids = None
    head: Callable[[Tensor], Tensor] = target.logits
    if TOKEN_IDS in weights:
        token_ids = weights.take_exact(TOKEN_IDS, *weights.shape_of(TOKEN_IDS)).flatten().long().tolist()
        if not token_ids or not 0 <= min(token_ids) <= max(token_ids) < target.config.vocab_size:
            raise weights.refuse("its heads were made for another vocabulary")
        table, bias = head_matrix(target)
        product = target.head_kernels.linear(table[token_ids], bias[token_ids])
        head = lambda states: target.adjusted(product(states))  # noqa: E731
    return Heads((_mtp if kind == "mtp" else _medusa)(weights, target, head), token_ids)


def _mtp(weights: Weights, target: Decoder, head: Callable[[Tensor], Tensor]) -> HeadLogits:
    """Head k is h + W·h, under the target's own head."""
    hidden, kernels = target.config.hidden_size, target.head_kernels
    names = sorted((name for name in weights.names if re.search(r"\d+\.proj\.weight$", name)), key=_numbers)
    if not names:
        raise weights.refuse("it has no MTP heads, which are named like mtp_heads.0.proj.weight")
    stacked = torch.cat([weights.take(name, hidden, hidden) for name in names])
    project = kernels.linear(stacked.to(kernels.device, kernels.dtype), None)
    weights.refuse_leftovers()

    def logits(states: Tensor) -> Tensor:
        shifted = project(states).unflatten(1, (-1, hidden)) + states[:, None]
        return head(shifted.flatten(0, 1)).unflatten(0, shifted.shape[:2])

    return logits


def _medusa(weights: Weights, target: Decoder, head: Callable[[Tensor], Tensor]) -> HeadLogits:
    """Heads and blocks are counted from the tensors, since some published configs miscount them."""
    hidden, vocab_size, kernels = target.config.hidden_size, target.config.vocab_size, target.head_kernels
    root = "medusa_head." if any(name.startswith("medusa_head.") for name in weights.names) else ""

    def linear(name: str, outputs: int, has_bias: bool) -> Callable[[Tensor], Tensor]:
        tensors = weights.take(f"{name}.weight", outputs, hidden), weights.bias(name, outputs, has_bias)
        weight, bias = (None if each is None else each.to(kernels.device, kernels.dtype) for each in tensors)
        assert weight is not None
        return kernels.linear(weight, bias)

    heads: list[tuple[list[Any], Any]] = []
    while f"{root}{len(heads)}.0.linear.weight" in weights:
        prefix, blocks = f"{root}{len(heads)}", list[Any]()
        while f"{prefix}.{len(blocks)}.linear.weight" in weights:
            blocks.append(linear(f"{prefix}.{len(blocks)}.linear", hidden, True))
        last = f"{prefix}.{len(blocks)}"
        heads.append((blocks, linear(last, vocab_size, False) if f"{last}.weight" in weights else None))
    if not heads:
        raise weights.refuse("it has no Medusa heads, which are named like 0.0.linear.weight")
    if not root:  # Otherwise the rest is the whole model.
        weights.refuse_leftovers()

    def logits(states: Tensor) -> Tensor:
        shifted = []
        for blocks, _ in heads:
            shifted.append(states)
            for block in blocks:
                shifted[-1] = shifted[-1] + F.silu(block(shifted[-1]))
        if not any(own for _, own in heads):  # One product reads the head's weights once.
            return head(torch.stack(shifted, 1).flatten(0, 1)).unflatten(0, (len(states), -1))
        return torch.stack([(own or head)(each) for (_, own), each in zip(heads, shifted, strict=True)], 1)

    return logits


def _numbers(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))
