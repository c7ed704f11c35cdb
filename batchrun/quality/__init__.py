"""Measures how good stored answers are: rows go in, and metrics come out. It imports no torch and opens no output."""
