"""A small stand-in for a Quazimoto model.py. It has that file's interface, and nothing of the real network.

Quazimoto is a family of models whose network is defined by its owner's own code, which --model-code names. Tests copy
this file beside a checkpoint to stand in for that code.

The config switches on optional features. `use_mtp` adds multi-token prediction heads, which draft later tokens.
`use_morphable` makes a "hybrid", whose layers each use either full or linear attention. `use_triattention` adds the
`triattn` module, which a checkpoint's `triattn_stats` are loaded into.
"""

from dataclasses import dataclass

import torch
from torch import nn

HIDDEN_SIZE = 16


@dataclass
class QuazimotoConfig:
    vocab_size: int
    block_size: int
    use_mtp: bool = False
    mtp_layers: int = 0
    use_morphable: bool = False
    morph_k_full: int | None = None
    use_triattention: bool = False
    triattn_budget: int | None = None
    triattn_window: int | None = None


class Mixer(nn.Module):
    """Stands in for an attention layer. `mode` selects the submodule to run: "full", or in a hybrid also "lin"."""

    def __init__(self, config):
        super().__init__()
        self.mode = "full"
        self.full = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE, batch_first=True)
        self.lin = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE, batch_first=True) if config.use_morphable else None


class QuazimotoLM(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, HIDDEN_SIZE)
        self.layers = nn.ModuleList(nn.ModuleDict({"attn": Mixer(config)}) for _ in range(2))
        self.head = nn.Linear(HIDDEN_SIZE, config.vocab_size)
        heads = [nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, bias=False) for _ in range(config.mtp_layers)]
        self.mtp_heads = nn.ModuleList(heads) if config.use_mtp else None
        self.triattn = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) if config.use_triattention else None

    def _states(self, ids, past=None):
        """Return the final hidden states, and the cache: each layer's last state."""
        assert len(ids) == 1
        assert ids.shape[1] <= self.config.block_size
        states = self.embedding(ids)
        new_past = []
        for layer, layer_past in zip(self.layers, past or [None, None], strict=True):
            mixed, last_state = getattr(layer.attn, layer.attn.mode)(states, layer_past)
            states = states + 4 * mixed
            new_past.append(last_state)
        if self.triattn:
            states = self.triattn(states)
        return states, new_past

    def forward(self, ids, past_key_values=None, use_cache=False):
        assert not (use_cache and self.config.use_morphable)
        states, past = self._states(ids, past_key_values)
        logits = self.head(states)
        # The two Nones stand for outputs of the real network that batchrun does not read.
        if use_cache:
            return logits, None, None, past
        return logits, None, None

    def forward_drafts(self, ids):
        """Return the next-token logits, and a list with the logits of each multi-token prediction head."""
        states = self._states(ids)[0]
        return self.head(states), [self.head(states + head(states)) for head in self.mtp_heads]

    def generate_hybrid(self, ids, n_new, temperature=1.0, top_k=0):
        """Return `ids` followed by `n_new` sampled tokens. batchrun uses this loop for hybrids, instead of its own."""
        for _ in range(n_new):
            logits = self(ids)[0][:, -1] / temperature
            if top_k:
                kth_largest = logits.topk(top_k).values[0, -1]
                logits[logits < kth_largest] = -torch.inf
            next_token = logits.softmax(-1).multinomial(1)
            ids = torch.cat([ids, next_token], 1)
        return ids
