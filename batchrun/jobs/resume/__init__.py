"""What is asked for, what is stored, and so what is left to do."""
