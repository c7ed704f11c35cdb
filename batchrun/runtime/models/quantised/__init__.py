"""The formats of quantised checkpoints. Each gives its matrices as `Quantised`, under their usual names."""
