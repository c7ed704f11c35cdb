"""Puts an embedding model or a classifier on the tuned path, if its network is BERT-like (see `bert.py`).

The libraries still load the model, and apply whatever comes after the pooling.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.encoders.bert import PackedBert, can_pack
from batchrun.runtime.encoders.classifier import Classifier
from batchrun.runtime.encoders.embedder import Embedder
from batchrun.runtime.encoders.encoder import Encoder, Piece, holds_special_token
from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.kinds.kind import Columns

# Spaces, capitals and accents show whether the library does more to a text than its tokenizer does.
_CHECKED_TEXTS = (" The Café closes at 10, on Sundays. ", "no")


class PackedEncoder(Encoder):
    """An encoder whose network runs packed. `library` is the same model as the libraries run it."""

    pads = False

    def __init__(self, library: Encoder, bert: PackedBert) -> None:
        self._library = library
        self._bert = bert
        self.num_layers = library.num_layers
        self.kernels_name = bert.kernels.name

    def columns(self, query: Query, pieces: list[Piece], outputs: np.ndarray) -> Columns:
        return self._library.columns(query, pieces, outputs)


class PackedEmbedder(PackedEncoder):
    def __init__(self, library: Embedder, bert: PackedBert) -> None:
        super().__init__(library, bert)
        self._embedder = library
        _, pooling, *self._later_modules = library.model
        self._takes_mean = pooling.pooling_mode == "mean"
        # A copy of the tokenizer's fast core saves most of the time that a short text takes to prepare.
        self._tokenizer = Tokenizer.from_str(library.model.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True  # A [SEP] in a text stays text.
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(library.model.max_seq_length)

    @staticmethod
    def suits(library: Embedder) -> bool:
        model = library.model
        pooling = model[1]
        has_simple_pooling = getattr(pooling, "pooling_mode", None) in ("mean", "cls") and pooling.include_prompt
        has_simple_prompts = not any(
            holds_special_token(text or "", model.tokenizer) for text in model.prompts.values()
        )
        is_fast = getattr(model.tokenizer, "is_fast", False) and "message" not in model.modalities
        return has_simple_pooling and has_simple_prompts and is_fast and can_pack(model[0].auto_model.config)

    def pieces(self, query: Query) -> list[Piece]:
        prompt = self._embedder.checked_prompt(query)
        if not query.texts:
            text = query.main_text
            token_ids = self._tokenizer.encode(prompt + text).ids
            if len(token_ids) < self._embedder.max_tokens(query):  # At the limit itself, it may have been truncated.
                return [Piece(token_ids, len(token_ids), end=len(text))]
        pieces = []
        for piece in self._embedder.pieces(query):
            pieces.append(piece._replace(content=self._tokenizer.encode(prompt + piece.content).ids, group=None))
        return pieces

    def run(self, pieces: list[Piece]) -> np.ndarray:
        features = {"sentence_embedding": self._bert.pooled([piece.content for piece in pieces], self._takes_mean)}
        for module in self._later_modules:
            if any(True for _ in module.parameters()):
                features["sentence_embedding"] = features["sentence_embedding"].to(self._bert.kernels.dtype)
            features = module(features)
        return features["sentence_embedding"].float().cpu().numpy()


class PackedClassifier(PackedEncoder):
    def __init__(self, library: Classifier, bert: PackedBert) -> None:
        super().__init__(library, bert)
        self._model = library.model

    def pieces(self, query: Query) -> list[Piece]:
        return [piece._replace(group=None) for piece in self._library.pieces(query)]

    def run(self, pieces: list[Piece]) -> np.ndarray:
        inputs = [piece.content for piece in pieces]
        has_types = self._model.config.model_type != "distilbert" and "token_type_ids" in inputs[0]
        token_types = [encoded["token_type_ids"] for encoded in inputs] if has_types else []
        first_states = self._bert.pooled([encoded["input_ids"] for encoded in inputs], False, token_types)
        return _head(self._model, first_states.to(self._model.dtype)).float().cpu().numpy()


def _head(model: Any, first_states: Tensor) -> Tensor:
    """Return a classifier's logits, given the last hidden state of each sequence's first token."""
    if model.config.model_type == "distilbert":
        return model.classifier(model.pre_classifier(first_states).relu())
    as_sequences = first_states[:, None]  # The other heads pick the first token themselves.
    if model.config.model_type == "bert":
        return model.classifier(model.bert.pooler(as_sequences))
    return model.classifier(as_sequences)


def packed_if_possible(library: Encoder, uses_fast_kernels: bool, notify: Callable[[str], None]) -> Encoder:
    """Return the encoder on the tuned path if it gives the library's own outputs there, and otherwise as it is."""
    packed: PackedEncoder
    if isinstance(library, Embedder) and PackedEmbedder.suits(library):
        bert = PackedBert(library.model[0].auto_model, uses_fast_kernels, notify)
        packed = PackedEmbedder(library, bert)
    elif isinstance(library, Classifier) and can_pack(library.model.config):
        bert = PackedBert(library.model.base_model, uses_fast_kernels, notify)
        packed = PackedClassifier(library, bert)
    else:
        return library
    try:
        if is_within_rounding(_checked_outputs(packed), _checked_outputs(library), bert.kernels.dtype):
            return packed
    except RowError:  # The model refuses these texts, as under a tiny --max-length, so nothing can be compared.
        return library
    notify("this encoder runs with padding, which is slower, since its outputs differed on the tuned path")
    return library


@torch.inference_mode()
def _checked_outputs(encoder: Encoder) -> Tensor:
    """Return the outputs for a few texts, as one row."""
    outputs = []
    for text in _CHECKED_TEXTS:
        query = Query(Settings(long="head"), document=text, question="why")
        outputs.append(encoder.run(encoder.pieces(query)))
    # A classifier has so few outputs that their spread says little, so the row includes a spread of 1.
    return torch.from_numpy(np.concatenate([*outputs, [-1.0, 1.0]], axis=None))
