"""`batchrun tune`: finds the best strategy for asking each decision of a task, and writes a task that uses it.

`tuner.tune_task` is the entry. `gold_rows` finds a question's labelled rows, and `strategies` lists the ways to ask it.
A `trials.Trial` runs one of them, `probes` fits linear probes on it and on what `encoding` gives, `halving` drops those
that fall behind, and `writing` saves the winners. `journal` keeps the answers meanwhile.
"""
