"""The general path: any causal model of transformers, with its own ("stock") modules, over batchrun's KV cache."""
