"""Messages and images to token ids and pixels."""
