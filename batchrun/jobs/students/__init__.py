"""Lets a student answer the easy rows of a run, under the job's promises (see `quality/students/`).

`reader.py` runs the student's own model. `teaching.py` has the job's model answer the rows that teach and test it, in
the one shard that holds the `lease.py`. `students.py` does both for a run, and stores the student's answers.
"""
