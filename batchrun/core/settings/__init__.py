"""Declares every setting once. The flags, the API's arguments, a task's keys, the checks and the help come from that.

`table.py` lists the settings, `option.py` says what a declaration holds, and `checks.py` validates and parses values.
"""
