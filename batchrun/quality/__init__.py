"""Measures how good stored answers are: rows go in, and metrics come out. It imports no torch and opens no output.

A gold value is a row's known right answer. A decision is an answer chosen among options, and has their probabilities.
"""
