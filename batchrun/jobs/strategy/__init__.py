"""Chooses how to ask a task's questions with fixed choices, from a sample of the rows and with no gold values.

`sample.py` holds a question's sampled rows and their answers. `policy.py` decides what to ask of them, and makes a
`Strategy`. `strategies.py` does so for a run: it stores the choice, and gives each request its scorer.
"""
