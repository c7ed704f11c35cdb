"""Guessing a generation's next tokens, and checking the guesses as branches of one step."""
