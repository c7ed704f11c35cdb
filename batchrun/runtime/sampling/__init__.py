"""From logits to a generation's next token, and to its end.

- `sampler.py`: turns a step's logits into tokens, on the device. Start here.
- `repetition.py`, `constraints.py` and `thought.py`: the rules that adjust or restrict the logits.
- `draw.py`: the random draw, and the greedy choice.
- `generation.py`: one generation's output, and when it ends.
- `batch.py` and `endings.py`: all running generations as arrays, so that most tokens cost no Python.
"""
