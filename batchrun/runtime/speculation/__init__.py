"""Speculative decoding: a drafter proposes a generation's next tokens, and one step of the model verifies them all.

- `speculator.py`: adds the drafts to a step, and verifies them. Start here.
- `draft.py`: a tree of draft tokens, and the interface of a drafter.
- `pacing.py`: decides when drafting saves time, and how large a draft should be.
- `ngram.py` and `heads.py`: the drafters that need no KV cache.
- `growth.py`: drafting with a network that has its own KV cache: a smaller model, EAGLE-3 (`eagle.py`) or the model's
  own multi-token prediction layer (`own_mtp.py`). `shifted.py` has the base class of the last two.
- `loading.py`: builds the drafter that was asked for.
"""
