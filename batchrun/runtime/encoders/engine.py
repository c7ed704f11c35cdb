"""The engine of an encoder. It packs sequences into steps, or batches those of like length if they need padding."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import Answer, Outcome, Query
from batchrun.runtime.device.hardware import device_name
from batchrun.runtime.encoders.encoder import Encoder, Piece
from batchrun.runtime.engine import is_out_of_memory
from batchrun.version import __version__

_STEP_TOKENS = {"cpu": 2048, "cuda": 32768}
_STEPS_WAITING = 16  # The more pieces wait, the closer the lengths within a batch.


@dataclass
class _Task:
    """A query that has not been answered."""

    request_id: int
    query: Query
    pieces: list[Piece]
    outputs: dict[int, np.ndarray] = field(default_factory=dict)  # By the index of the piece.


class _Waiting(NamedTuple):
    """A piece that has not been run."""

    task: _Task
    piece_index: int

    @property
    def piece(self) -> Piece:
        return self.task.pieces[self.piece_index]


class EncoderEngine:
    """Takes queries with `submit`, and returns their outcomes from `step`. It implements `SessionEngine`."""

    def __init__(self, encoder: Encoder, kind: str, device: torch.device, step_tokens: int | None = None) -> None:
        """Wrap an encoder, which answers requests of this `kind`."""
        self._encoder = encoder
        self._kind = kind
        self._device = device
        self._step_tokens = step_tokens or _STEP_TOKENS[device.type]
        self._waiting: list[_Waiting] = []
        self._num_waiting_tokens = 0
        self._finished: list[tuple[int, Outcome]] = []

    @property
    def numerics(self) -> dict[str, str | None]:
        return {
            "encoder_kernels": self._encoder.kernels_name,
            "device": device_name(self._device),
            "batchrun": __version__,
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
            "sentence-transformers": version("sentence-transformers"),
        }

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._finished

    @property
    def wants_more(self) -> bool:
        return self._num_waiting_tokens < _STEPS_WAITING * self._step_tokens

    @property
    def renderer(self) -> NoReturn:
        raise Refusal("the model is an encoder, and this needs one that writes text; give another --model")

    def written_so_far(self, request_id: int) -> None:
        return None

    def drop_all(self) -> None:
        self._waiting = []
        self._num_waiting_tokens = 0
        self._finished = []

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query) -> None:
        try:
            refusal = query.refusal_by(self._kind)
            if refusal:
                raise refusal
            task = _Task(request_id, query, self._encoder.pieces(query))
        except RowError as error:
            self._finished.append((request_id, error))
            return
        self._waiting += [_Waiting(task, index) for index in range(len(task.pieces))]
        self._num_waiting_tokens += sum(piece.num_tokens for piece in task.pieces)

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        if self._waiting:
            self._run(self._next_padded_batch() if self._encoder.pads else self._next_packed_batch())
        finished = self._finished
        self._finished = []
        return finished

    def _next_packed_batch(self) -> list[int]:
        """Return the indices of the oldest waiting pieces that fit the step."""
        num_tokens = 0
        for index, waiting in enumerate(self._waiting):
            num_tokens += waiting.piece.num_tokens
            if index and num_tokens > self._step_tokens:
                return list(range(index))
        return list(range(len(self._waiting)))

    def _next_padded_batch(self) -> list[int]:
        """Return the indices of the oldest waiting piece, and of those closest to it in length that fit the step."""
        oldest = self._waiting[0].piece
        candidates = [index for index, waiting in enumerate(self._waiting) if waiting.piece.group == oldest.group]
        candidates.sort(key=lambda index: abs(self._waiting[index].piece.num_tokens - oldest.num_tokens))
        batch: list[int] = []
        longest = 0
        for index in candidates:
            longest = max(longest, self._waiting[index].piece.num_tokens)
            if batch and longest * (len(batch) + 1) > self._step_tokens:
                break
            batch.append(index)
        return batch

    def _run(self, indices: list[int]) -> None:
        batch = [self._waiting[index] for index in indices]
        try:
            outputs = self._encoder.run([waiting.piece for waiting in batch])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(batch) == 1:
                raise
            self._step_tokens //= 2  # The pieces keep waiting, for smaller steps.
            return
        for index in sorted(indices, reverse=True):
            del self._waiting[index]
        for (task, piece_index), output in zip(batch, outputs, strict=True):
            self._num_waiting_tokens -= task.pieces[piece_index].num_tokens
            task.outputs[piece_index] = output
            if len(task.outputs) == len(task.pieces):
                self._finished.append((task.request_id, self._outcome_of(task)))

    def _outcome_of(self, task: _Task) -> Outcome:
        outputs = np.array([task.outputs[index] for index in range(len(task.pieces))])
        if not np.isfinite(outputs).all():
            problem = "the model's output is not finite; try --precision fp32"
            return RowError(ErrorCode.NON_FINITE_LOGITS, task.query.input_field, problem)
        return Answer(
            prompt_tokens=sum(piece.num_tokens for piece in task.pieces),
            reused_tokens=0,
            executed_layers=self._encoder.num_layers,
            execution="full",
            **self._encoder.columns(task.query, task.pieces, outputs),
        )
