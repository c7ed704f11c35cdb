"""Runs a job: its plan, its workers, its shards and its progress."""
