"""`tune`: finds the best way to ask each decision of a task."""
