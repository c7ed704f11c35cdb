"""Turns texts into vectors, with the pooling and the prompts that the model's makers saved with it.

sentence-transformers would silently cut a text that is too long, and obey a special token in it. So both are settled
here, before it is given the text.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.encoders.encoder import Encoder, Piece, holds_special_token, special_token_error, too_long
from batchrun.runtime.kinds import implementation_of
from batchrun.runtime.kinds.kind import Columns, Reading


class _Group(NamedTuple):
    """What the texts of one batch have in common."""

    prompt: str  # The model's own words before a text, such as "query: ".
    has_special_tokens: bool  # Whether the texts spell special tokens, which must be read as plain text.


class Embedder(Encoder):
    """Answers requests for embeddings, and decisions whose linear probe reads an embedding."""

    def __init__(
        self,
        checkpoint: EncoderCheckpoint,
        device: torch.device,
        dtype: torch.dtype,
        max_length: int | None = None,
        probes: Iterable[ProbeFile] = (),
    ) -> None:
        from sentence_transformers import SentenceTransformer  # The import takes seconds.

        self.model = SentenceTransformer(
            str(checkpoint.folder),
            device=str(device),
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"dtype": dtype},
        )
        self._max_length = min(self.model.max_seq_length, max_length or self.model.max_seq_length)
        self.model.max_seq_length = self._max_length
        self._tokenizer = self.model.tokenizer
        self._uses_chat_template = "message" in self.model.modalities
        self._probes = {probe.sha256: probe for probe in probes}
        self._overheads: dict[str, int] = {}  # By prompt.
        self.num_layers = self.model[0].auto_model.config.get_text_config().num_hidden_layers
        self._width = self.model.get_embedding_dimension() or 0

    def pieces(self, query: Query) -> list[Piece]:
        prompt = self.checked_prompt(query)
        pieces = []
        for text_index, text in enumerate(query.texts or [query.main_text]):
            pieces += [piece._replace(text_index=text_index) for piece in self._pieces_of(text, prompt, query)]
        return pieces

    def checked_prompt(self, query: Query) -> str:
        """Return the model's own words that go before the query's texts. Raise RowError if it cannot be answered."""
        if query.images:
            raise RowError(ErrorCode.UNSUPPORTED, "document", "an encoder takes no images; give text")
        if (query.settings.dimensions or 0) > self._width:
            raise RowError(ErrorCode.BAD_FIELD, "dimensions", f"the model's vectors have {self._width}; give fewer")
        prompts = self.model.prompts
        name = query.settings.prompt_name or self.model.default_prompt_name
        if name is None:
            return ""
        # sentence-transformers gives every model empty prompts of these names, so asking for one may have no effect.
        names = [known for known, prompt in prompts.items() if prompt]
        if name not in prompts or (query.settings.prompt_name and not names):
            remedy = f"give one of {', '.join(names)}" if names else "remove it, and put any prefix into the text"
            raise RowError(ErrorCode.BAD_FIELD, "prompt_name", f"the model has no prompt '{name}'; {remedy}")
        return prompts[name] or ""

    def max_tokens(self, query: Query) -> int:
        """Return the most tokens that one sequence of the query may have."""
        return min(self._max_length, query.settings.chunk_tokens or self._max_length)

    def _overhead_of(self, prompt: str) -> int:
        """Return the number of tokens that the prompt and the special tokens add to a text."""
        if prompt not in self._overheads:
            self._overheads[prompt] = self.model.preprocess([""], prompt=prompt or None)["input_ids"].shape[-1]
        return self._overheads[prompt]

    def _pieces_of(self, text: str, prompt: str, query: Query) -> list[Piece]:
        """Return the whole text or, as the `long` setting says, its start or its chunks."""
        group = _Group(prompt, holds_special_token(text, self._tokenizer))
        if group.has_special_tokens and (self._uses_chat_template or holds_special_token(prompt, self._tokenizer)):
            raise special_token_error(query)
        overhead = self._overhead_of(prompt)
        limit = self.max_tokens(query)
        room = max(limit - overhead, 1)
        spans = self._tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        if len(spans) <= room:
            return [Piece(text, len(spans) + overhead, group, end=len(text))]

        # A probe was fitted on whole texts, so it reads all the chunks of one.
        long = "chunks" if query.head else query.settings.long
        if long == "error":
            remedy = "--long head embeds its start, and --long chunks all of it"
            raise too_long(query, len(spans) + overhead, limit, remedy)
        pieces = []
        for first in range(0, len(spans) if long == "chunks" else room, room):
            chunk_spans = spans[first : first + room]
            start = chunk_spans[0][0] if first else 0
            end = len(text) if first + room >= len(spans) else chunk_spans[-1][1]
            pieces.append(Piece(text[start:end], len(chunk_spans) + overhead, group, end=end))
        return pieces

    def run(self, pieces: list[Piece]) -> np.ndarray:
        group = pieces[0].group
        assert isinstance(group, _Group)
        self._tokenizer.split_special_tokens = group.has_special_tokens
        texts = [piece.content for piece in pieces]
        vectors = self.model.encode(
            texts, prompt=group.prompt, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
        )
        return vectors.float().cpu().numpy()

    def columns(self, query: Query, pieces: list[Piece], outputs: np.ndarray) -> Columns:
        vectors = [_shortened(vector, query.settings.dimensions) for vector in _vector_of_each_text(pieces, outputs)]
        if query.head:
            probe = self._probes[query.head.sha256 or ""]
            reading = Reading(probe.logits_of_embedding(vectors[0]).tolist())
            decision = implementation_of(query).columns(query, [reading])
            return decision | {"strategy": probe.strategy, "review_reason": probe.review_reason}
        columns: Columns = {}
        if query.texts:
            columns["embeddings"] = [vector.tolist() for vector in vectors]
        else:
            columns["embedding"] = vectors[0].tolist()
        if query.settings.long != "error":
            end_of_text = {piece.text_index: piece.end for piece in pieces}  # A text's last piece wins.
            columns["read_characters"] = sum(end_of_text.values())
            columns["document_characters"] = sum(map(len, query.texts or [query.main_text]))
        return columns


def _vector_of_each_text(pieces: list[Piece], outputs: np.ndarray) -> Iterator[np.ndarray]:
    start = 0
    for _, of_text in groupby(pieces, attrgetter("text_index")):
        token_counts = [piece.num_tokens for piece in of_text]
        yield _merged(outputs[start : start + len(token_counts)], token_counts)
        start += len(token_counts)


def _merged(vectors: np.ndarray, token_counts: list[int]) -> np.ndarray:
    """Return the mean of the chunks' vectors, weighted by their tokens, at the norm that a single vector has."""
    if len(vectors) == 1:
        return vectors[0]
    mean = np.average(vectors, axis=0, weights=token_counts)
    return mean * np.linalg.norm(vectors, axis=1).mean() / np.linalg.norm(mean)


def _shortened(vector: np.ndarray, dimensions: int | None) -> np.ndarray:
    """Return the vector's first dimensions at its whole norm, so that a unit vector stays one."""
    if dimensions is None:
        return vector
    start = vector[:dimensions]
    return start * np.linalg.norm(vector) / np.linalg.norm(start)
