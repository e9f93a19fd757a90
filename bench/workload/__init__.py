"""What to send: prompts of known lengths, as request bodies."""
