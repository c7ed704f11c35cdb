"""A small stand-in for a Quazimoto model.py. It has that file's interface, and nothing of the real network."""

from dataclasses import dataclass

import torch
from torch import nn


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
    def __init__(self, config):
        super().__init__()
        self.full, self.mode = nn.GRU(16, 16, batch_first=True), "full"
        self.lin = nn.GRU(16, 16, batch_first=True) if config.use_morphable else None


class QuazimotoLM(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.embedding = config, nn.Embedding(config.vocab_size, 16)
        self.layers = nn.ModuleList(nn.ModuleDict({"attn": Mixer(config)}) for _ in range(2))
        self.head = nn.Linear(16, config.vocab_size)
        heads = [nn.Linear(16, 16, bias=False) for _ in range(config.mtp_layers)]
        self.mtp_heads = nn.ModuleList(heads) if config.use_mtp else None
        self.triattn = nn.Linear(16, 16) if config.use_triattention else None

    def _states(self, ids, past=None):
        assert len(ids) == 1 and ids.shape[1] <= self.config.block_size
        states, new = self.embedding(ids), []
        for layer, earlier in zip(self.layers, past or [None, None], strict=True):
            mixed, last = getattr(layer.attn, layer.attn.mode)(states, earlier)
            states, new = states + 4 * mixed, [*new, last]
        return self.triattn(states) if self.triattn else states, new

    def forward(self, ids, past_key_values=None, use_cache=False):
        assert not (use_cache and self.config.use_morphable)
        states, past = self._states(ids, past_key_values)
        return (self.head(states), None, None, past) if use_cache else (self.head(states), None, None)

    def forward_drafts(self, ids):
        states = self._states(ids)[0]
        return self.head(states), [self.head(states + head(states)) for head in self.mtp_heads]

    def generate_hybrid(self, ids, n_new, temperature=1.0, top_k=0):
        for _ in range(n_new):
            logits = self(ids)[0][:, -1] / temperature
            if top_k:
                logits[logits < logits.topk(top_k).values[0, -1]] = -torch.inf
            ids = torch.cat([ids, logits.softmax(-1).multinomial(1)], 1)
        return ids
