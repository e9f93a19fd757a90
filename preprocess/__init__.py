"""Messages and text to token ids."""
