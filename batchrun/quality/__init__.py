"""How good stored answers are: rows in, figures out. No torch, and no files."""
