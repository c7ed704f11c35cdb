"""Fits a student, which is a cheap classifier that imitates the model, and tests on which rows it may answer.

`classifier.py` is the student. `promises.py` says which of its errors count, and `bounds.py` limits their number from a
random sample. `forecast.py` predicts what such a test will allow. `course.py` joins these, and decides which rows the
model is asked. Nothing here reads a file or runs a model.
"""
