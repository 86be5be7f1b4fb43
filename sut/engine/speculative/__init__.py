"""Speculative decoding: a drafter guesses the next tokens, and one step of the model checks them all."""
