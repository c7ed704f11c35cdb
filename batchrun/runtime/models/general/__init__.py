"""The general path: any causal model of transformers, with its own modules, over batchrun's KV cache."""
