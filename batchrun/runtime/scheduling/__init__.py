"""The radix tree, the bookkeeping of the KV cache, and the choice of what each step computes.

Everything here is plain Python and NumPy on token ids and counts. The KV cache's tensors belong to the model.

- `scheduler.py`: continuous batching, with admission, chunked prefill and preemption. Start here.
- `tree.py`: the radix tree, through which prompts share their prefixes.
- `cache_manager.py` and `slots.py`: which slots of the KV cache each radix node holds.
- `batch_slots.py`: the `Sequence` record, and the arrays that hold the state of the running sequences.
- `step.py` and `layout.py`: the index arrays that describe one forward pass, and how they are built.
"""
