"""A decoder's token embeddings and its output head, which turns hidden states into logits."""

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.projections import Linears
from batchrun.runtime.models.weights import Factors, Weights

_MATRIX_PARTS = ("weight", "A", "B", "c")  # A matrix is stored whole, or as three factors.


class Vocabulary:
    """Holds the embeddings on the device of `kernels`, and the head on the device of `head_kernels`."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        root: str,
        *,
        kernels: PlainKernels,
        head_kernels: PlainKernels,
        candidates: list[int],
    ) -> None:
        """Load the embeddings and the head. `root` is the prefix of the decoder's weights, such as "model".

        `candidates` are token ids. `candidate_head` computes only their logits, which is cheaper than the whole head.
        It is None if there are no candidates, or if the head is factorised.
        """
        shape = (config.vocab_size, config.hidden_size)
        embeddings = weights.matrix(f"{root}.embed_tokens", *shape)
        head_name = "language_model.lm_head" if root == "language_model.model" else "lm_head"
        has_own_head = any(f"{head_name}.{part}" in weights for part in _MATRIX_PARTS)
        is_tied = config.tied_head and not has_own_head
        if is_tied:
            head = embeddings
            bias = None
        else:
            head = weights.matrix(head_name, *shape)
            bias = weights.bias(head_name, config.vocab_size, is_expected=False)

        self._scale = config.embedding_scale
        # Factorised embeddings are a narrow table [vocabulary, rank], followed by a linear map to the hidden size.
        table = embeddings.up if isinstance(embeddings, Factors) else embeddings
        self._table = table.to(kernels.device)
        self._to_hidden_size = None
        if isinstance(embeddings, Factors):
            scaled_down = embeddings.down.float() * embeddings.scale
            self._to_hidden_size = kernels.wide_linear(scaled_down.to(kernels.device))

        self.candidate_head = None
        if not isinstance(head, Factors):
            if candidates:
                rows = head[candidates].float().to(head_kernels.device, head_kernels.dtype)
                self.candidate_head = head_kernels.linear(rows, None)
            if is_tied:
                head = self._table  # If both are on the same device, they then share one copy.
        self.head = Linears(head_kernels).of([head], [bias])

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return the tokens' embeddings [tokens, hidden] in fp32."""
        rows = self._table[token_ids].float()
        if self._scale != 1:
            rows.mul_(self._scale)
        return rows if self._to_hidden_size is None else self._to_hidden_size(rows)
