"""The general path: any causal model of transformers, with its stock modules, over the same tree and cache."""
