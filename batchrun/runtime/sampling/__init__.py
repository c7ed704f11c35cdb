"""From logits to a generation's next token, and to its end."""
