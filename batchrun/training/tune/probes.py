"""Fits the linear probes that `batchrun tune` tries: on a text's embedding, on a hidden state, or on both.

Gold rows are those whose correct answer is known. A probe is judged on each by a fit that has not seen it.
"""

from typing import NamedTuple

import numpy as np

from batchrun.checkpoints.head_file import ProbeEncoder
from batchrun.quality.bias import softmax
from batchrun.training import ridge
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.variants import FittedProbe, RowProbabilities


class Embeddings(NamedTuple):
    """An encoder's vectors for one question."""

    encoder: ProbeEncoder
    of_rows: np.ndarray  # [gold rows, dimensions]
    of_options: np.ndarray  # [options, dimensions], for each option's name and description.


class HiddenStates(NamedTuple):
    """A strategy's hidden states for some gold rows. A multi-label row has one for each label, which is a part."""

    row_indices: list[int]
    states: np.ndarray  # [rows * parts, depths, hidden]
    depths: tuple[int, ...]


def can_cross_validate(rows: GoldRows, row_indices: list[int]) -> bool:
    return len(set(rows.groups[row_indices])) >= ridge.FOLDS


def probe_on_embeddings(rows: GoldRows, embeddings: Embeddings) -> tuple[FittedProbe, RowProbabilities]:
    """Return a probe on the embeddings alone, and each row's cross-validated probabilities.

    Each option's own name counts as one more row of it. So an option with few gold rows, or none, can still be given.
    """
    row_indices = list(range(len(rows)))
    num_options = len(embeddings.of_options)
    cases = ridge.Cases(
        states=np.concatenate([embeddings.of_rows, embeddings.of_options])[:, None],
        gold=np.concatenate([_gold_of(rows, row_indices), np.arange(num_options)]),
        num_options=num_options,
        folds=np.concatenate([ridge.folds_of(rows.groups), np.full(num_options, ridge.NEVER_HELD_OUT)]),
        balances=rows.is_skewed,
    )
    fitted = ridge.fit(cases)
    no_weight = np.zeros((num_options, 0))
    probe = FittedProbe(no_weight, fitted.bias, 0, row_indices, embeddings.encoder, encoder_weight=fitted.weight)
    return probe, _held_out_probabilities(rows, row_indices, ridge.cross_validated(cases)[: len(rows)])


def probe_on_states(
    rows: GoldRows, hidden: HiddenStates, embeddings: Embeddings | None = None
) -> tuple[FittedProbe, RowProbabilities]:
    """Return a probe on the hidden states, joined with any embeddings, and each row's cross-validated probabilities."""
    row_indices = hidden.row_indices
    states = hidden.states
    _, num_depths, hidden_size = states.shape
    block_sizes = [hidden_size]
    if embeddings:
        at_every_depth = np.repeat(embeddings.of_rows[row_indices, None], num_depths, axis=1)
        states = np.concatenate([states, at_every_depth], axis=2)
        block_sizes.append(embeddings.of_rows.shape[1])
    num_parts = len(states) // len(row_indices)
    cases = ridge.Cases(
        states=states,
        gold=_gold_of(rows, row_indices),
        num_options=2 if rows.is_multi_label else len(rows.queries[0].choices or ()),
        folds=ridge.folds_of(rows.groups[row_indices]).repeat(num_parts),
        balances=rows.is_skewed,
        block_sizes=tuple(block_sizes),
    )
    fitted = ridge.fit(cases)
    probe = FittedProbe(fitted.weight[:, :hidden_size], fitted.bias, hidden.depths[fitted.layer], row_indices)
    if embeddings:
        probe = probe._replace(encoder=embeddings.encoder, encoder_weight=fitted.weight[:, hidden_size:])
    return probe, _held_out_probabilities(rows, row_indices, ridge.cross_validated(cases))


def _gold_of(rows: GoldRows, row_indices: list[int]) -> np.ndarray:
    return np.concatenate([rows.graded[index].gold for index in row_indices])


def _held_out_probabilities(rows: GoldRows, row_indices: list[int], logits: np.ndarray) -> RowProbabilities:
    probabilities = softmax(logits)
    if rows.is_multi_label:  # A row of results holds each label's probability of yes, which is the first option.
        probabilities = probabilities[:, 0].reshape(len(row_indices), -1)
    return dict(zip(row_indices, probabilities, strict=True))
