"""Finds, describes and hashes a model's files. Nothing here imports torch, so a job can be checked quickly.

- `checkpoint.py`: a model in a folder or on the Hugging Face hub. `gguf_file.py` and `single_file.py` have the others.
- `digests.py`: the hashes that go into the model identity.
- `outline.py`: the structure of a `torch.save` file, read safely.
- `adapter_files.py` and `head_file.py`: a LoRA adapter, and a linear probe.
"""
