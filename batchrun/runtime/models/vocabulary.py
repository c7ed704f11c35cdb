"""A model's two ends: from tokens to states, and from states to logits."""

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.projections import Linears
from batchrun.runtime.models.weights import Factors, Weights


class Vocabulary:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        root: str,
        first: PlainKernels,
        last: PlainKernels,
        candidates: list[int],
    ) -> None:
        """`candidates` are tokens whose rows of the head are also kept apart."""
        shape = config.vocab_size, config.hidden_size
        table = weights.matrix(f"{root}.embed_tokens", *shape)
        name = "language_model.lm_head" if root == "language_model.model" else "lm_head"
        is_tied = config.tied_head and not any(f"{name}.{part}" in weights for part in ("weight", "A", "B", "c"))
        self._scale = config.embedding_scale
        head = table if is_tied else weights.matrix(name, *shape)
        bias = None if is_tied else weights.bias(name, config.vocab_size, is_expected=False)
        self._table = (table.up if isinstance(table, Factors) else table).to(first.device)
        self._widening = None
        if isinstance(table, Factors):
            self._widening = first.wide_linear((table.down.float() * table.scale).to(first.device))
        if not isinstance(head, Factors):
            rows = head[candidates].float().to(last.device, last.dtype)
            self.candidate_head = last.linear(rows, None) if candidates else None
            head = self._table if is_tied else head  # On one device, it is then stored once.
        self.head = Linears(last).of([head], [bias])

    def embed(self, token_ids: Tensor) -> Tensor:
        """In fp32."""
        rows = self._table[token_ids].float()
        rows = rows if self._scale == 1 else rows.mul_(self._scale)
        return rows if self._widening is None else self._widening(rows)
