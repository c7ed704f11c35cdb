"""Runs encoders: embedding models through sentence-transformers, and classifiers through transformers.

An encoder reads a text once and writes nothing, so it needs no KV cache and no scheduler. `engine.py` batches the
queries for an `Embedder` or a `Classifier`. `packed.py` puts those that are BERT-like on the tuned path, which is
`bert.py`. `beside.py` runs an embedder beside a language model, for tuned tasks.
"""
