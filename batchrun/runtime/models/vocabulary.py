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
        is_tied = config.tied_head and not any(f"lm_head.{name}" in weights for name in ("weight", "A", "B", "c"))
        head = table if is_tied else weights.matrix("lm_head", *shape)
        bias = None if is_tied else weights.bias("lm_head", config.vocab_size, is_expected=False)
        self._table = (table.up if isinstance(table, Factors) else table).to(first.device)
        self._widening = (table.down.float() * table.scale).T.to(first.device) if isinstance(table, Factors) else None
        if isinstance(head, Tensor):
            self.candidate_rows = head[candidates].to(last.device, last.dtype)
            head = self._table if is_tied else head  # On one device, it is then stored once.
        self.head = Linears(last).of([head], [bias])

    def embed(self, token_ids: Tensor) -> Tensor:
        """In fp32."""
        rows = self._table[token_ids].float()
        return rows if self._widening is None else rows @ self._widening
