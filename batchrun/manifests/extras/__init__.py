"""Fields that batchrun has no name for, but that are meant for the model, such as `passage` or `max_new_tokens`.

Passing them through as metadata would give wrong answers in silence. So a field that has only one reading is used, and
any other refuses the run with a remedy. `adoption.py` is the entry point, and each other module knows one kind.
"""
