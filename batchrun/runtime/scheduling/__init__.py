"""The token tree, its cache slots, and what each step computes. Plain Python on ids and counts."""
