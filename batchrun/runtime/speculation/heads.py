"""Drafters made of multi-token prediction (MTP) heads or Medusa heads, which need no KV cache.

They propose tokens for the "target", which is the model being served.

All heads read the hidden state from which the newest token was sampled. Head k, counted from 0, predicts the token that
comes k + 1 positions after the newest, and so fills one level of the tree of draft tokens. The heads do not see each
other's tokens, so every node of a level is offered the same children.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.single_file.owners_code import ModelCodeNetwork
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft

WIDTH = 10  # The number of candidate tokens at each position (the k of top-k).
TOKEN_IDS = "token_ids"  # The name of the tensor in which `batchrun train-heads` stores the heads' vocabulary.

Projection = Callable[[Tensor], Tensor]  # [rows, hidden] -> [rows, outputs]
HeadLogits = Callable[[Tensor], Tensor]  # [rows, hidden] -> [rows, heads, vocabulary]


def top_tokens(logits: Tensor, count: int) -> tuple[list[Any], list[Any]]:
    """Return the `count` likeliest columns along the last dimension, and their probabilities, as nested lists."""
    probabilities = logits.float().softmax(-1).nan_to_num_()
    top = probabilities.topk(min(count, logits.shape[-1]))
    return top.indices.tolist(), top.values.tolist()


class DraftHeads:
    """A drafter that fills one level of the tree from each head."""

    slot_bytes = 0  # The heads need no KV cache.

    def __init__(self, logits: HeadLogits, token_ids: list[int] | None = None, width: int = WIDTH) -> None:
        """Wrap the heads. If they cover only part of the vocabulary, `token_ids` has the token of each logit column."""
        self._logits = logits
        self._token_ids = token_ids
        self._width = width

    def start(self, num_slots: int, cache: Any) -> None:
        pass

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        ready_drafts = []
        states = []
        for draft in drafts.values():
            if draft.hidden_state is not None:
                ready_drafts.append(draft)
                states.append(draft.hidden_state)
        if not states:
            return

        all_columns, all_probabilities = top_tokens(self._logits(torch.stack(states)), self._width)
        for draft, columns, probabilities in zip(ready_drafts, all_columns, all_probabilities, strict=True):
            self._fill_levels(draft, columns, probabilities)

    def _fill_levels(
        self, draft: Draft, columns_by_head: list[list[int]], probabilities_by_head: list[list[float]]
    ) -> None:
        """Add one level to the draft for each head, from that head's likeliest columns."""
        level = [ROOT]
        for columns, probabilities in zip(columns_by_head, probabilities_by_head, strict=True):
            tokens = [self._token_ids[column] for column in columns] if self._token_ids else columns
            level = _add_level(draft, level, tokens, probabilities)


class ModelCodeHeads(DraftHeads):
    """The heads of a model that is run by its author's own Python code (--model-code).

    That code can compute the heads' logits only in a forward pass without its KV cache. So `gives_heads`, which selects
    that kind of pass, is set only while drafts are wanted.
    """

    def __init__(self, network: ModelCodeNetwork) -> None:
        # That code runs one sequence at a time, so it can verify only a chain of tokens and not a tree.
        super().__init__(network.head_logits, width=1)
        self._network = network

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        last_pass_gave_heads = self._network.gives_heads
        self._network.gives_heads = bool(drafts)
        if last_pass_gave_heads:  # Otherwise the drafts' hidden states lack the heads' logits until the next step.
            super().fill(drafts)


def _add_level(draft: Draft, parents: list[int], tokens: list[int], probabilities: list[float]) -> list[int]:
    """Offer every token under every parent, and return the likeliest of the new nodes."""
    new_nodes = []
    for parent in parents:
        for token, probability in zip(tokens, probabilities, strict=True):
            node = draft.offer(parent, token, probability)
            if node is not None:
                new_nodes.append(node)
    return draft.likeliest(new_nodes, draft.size)


def head_matrix(target: Decoder) -> tuple[Tensor, Tensor]:
    """Return the weight [vocabulary, hidden] and the bias of the target's LM head, however they are stored."""
    kernels = target.head_kernels
    hidden_size = target.config.hidden_size
    # Run the head on an identity matrix plus a last row of zeros. That row gives the bias, the others weight + bias.
    inputs = torch.eye(hidden_size + 1, hidden_size, device=kernels.device, dtype=kernels.dtype)
    logits = target.vocabulary.head(inputs)
    bias = logits[-1]
    weight = (logits[:-1] - bias).T
    return weight.contiguous(), bias.clone()


def load_heads(kind: str, weights: Weights, target: Decoder) -> DraftHeads:
    """Return a drafter from the weights of "mtp" or "medusa" heads."""
    token_ids = None
    lm_head: Projection = target.logits
    if TOKEN_IDS in weights:
        stored_ids = weights.take_exact(TOKEN_IDS, *weights.shape_of(TOKEN_IDS))
        token_ids = stored_ids.flatten().long().tolist()
        if not token_ids or min(token_ids) < 0 or max(token_ids) >= target.config.vocab_size:
            raise weights.refuse("its heads were made for another vocabulary")
        lm_head = _lm_head_for(token_ids, target)

    load = _load_mtp if kind == "mtp" else _load_medusa
    return DraftHeads(load(weights, target, lm_head), token_ids)


def _lm_head_for(token_ids: list[int], target: Decoder) -> Projection:
    """Return the target's LM head restricted to these tokens, which saves most of the cost of drafting."""
    weight, bias = head_matrix(target)
    project = target.head_kernels.linear(weight[token_ids], bias[token_ids])

    def logits(states: Tensor) -> Tensor:
        return target.adjusted(project(states))  # `adjusted` is the model's own post-processing of logits.

    return logits


def _load_mtp(weights: Weights, target: Decoder, lm_head: Projection) -> HeadLogits:
    """Load MTP heads. Each maps a hidden state h to h + W·h, which goes through the target's LM head."""
    hidden_size = target.config.hidden_size
    kernels = target.head_kernels
    names = [name for name in weights.names if re.search(r"\d+\.proj\.weight$", name)]
    if not names:
        raise weights.refuse("it has no MTP heads, which are named like mtp_heads.0.proj.weight")
    names.sort(key=_numbers_in)
    stacked = torch.cat([weights.take(name, hidden_size, hidden_size) for name in names])
    project = kernels.linear(stacked.to(kernels.device, kernels.dtype), None)
    weights.refuse_leftovers()

    def logits(states: Tensor) -> Tensor:
        head_states = project(states).unflatten(1, (-1, hidden_size)) + states[:, None]  # [rows, heads, hidden]
        flat_logits = lm_head(head_states.flatten(0, 1))  # [rows * heads, vocabulary]
        return flat_logits.unflatten(0, head_states.shape[:2])

    return logits


class _MedusaHead(NamedTuple):
    """Some residual blocks, and then an LM head of its own or the target's."""

    blocks: list[Projection]
    own_lm_head: Projection | None

    def transform(self, states: Tensor) -> Tensor:
        for block in self.blocks:
            states = states + F.silu(block(states))
        return states


def _load_medusa(weights: Weights, target: Decoder, lm_head: Projection) -> HeadLogits:
    """Load Medusa heads. Heads and blocks are counted from the tensors, since some published configs miscount them."""
    holds_whole_model = any(name.startswith("medusa_head.") for name in weights.names)
    root = "medusa_head." if holds_whole_model else ""
    heads: list[_MedusaHead] = []
    while f"{root}{len(heads)}.0.linear.weight" in weights:
        heads.append(_load_medusa_head(weights, target, prefix=f"{root}{len(heads)}"))
    if not heads:
        raise weights.refuse("it has no Medusa heads, which are named like 0.0.linear.weight")
    if not holds_whole_model:
        weights.refuse_leftovers()
    all_share_lm_head = all(head.own_lm_head is None for head in heads)

    def logits(states: Tensor) -> Tensor:
        head_states = [head.transform(states) for head in heads]
        if all_share_lm_head:  # A single matrix product then reads the LM head's weights only once.
            stacked = torch.stack(head_states, 1)  # [rows, heads, hidden]
            flat_logits = lm_head(stacked.flatten(0, 1))  # [rows * heads, vocabulary]
            return flat_logits.unflatten(0, (len(states), -1))
        head_logits = []
        for head, transformed in zip(heads, head_states, strict=True):
            project = head.own_lm_head or lm_head
            head_logits.append(project(transformed))
        return torch.stack(head_logits, 1)

    return logits


def _load_medusa_head(weights: Weights, target: Decoder, prefix: str) -> _MedusaHead:
    """Load one head. With n blocks, they are PREFIX.0.linear to PREFIX.{n-1}.linear, and any LM head is PREFIX.{n}."""
    hidden_size = target.config.hidden_size
    kernels = target.head_kernels

    def load_linear(name: str, num_outputs: int, has_bias: bool) -> Projection:
        weight = weights.take(f"{name}.weight", num_outputs, hidden_size)
        bias = weights.bias(name, num_outputs, has_bias)
        if bias is not None:
            bias = bias.to(kernels.device, kernels.dtype)
        return kernels.linear(weight.to(kernels.device, kernels.dtype), bias)

    blocks: list[Projection] = []
    while f"{prefix}.{len(blocks)}.linear.weight" in weights:
        blocks.append(load_linear(f"{prefix}.{len(blocks)}.linear", hidden_size, has_bias=True))

    own_lm_head = None
    lm_head_name = f"{prefix}.{len(blocks)}"
    if f"{lm_head_name}.weight" in weights:
        own_lm_head = load_linear(lm_head_name, target.config.vocab_size, has_bias=False)
    return _MedusaHead(blocks, own_lm_head)


def _numbers_in(name: str) -> list[int]:
    """Return the numbers in a tensor's name, so that head 10 sorts after head 9."""
    return [int(digits) for digits in re.findall(r"\d+", name)]
