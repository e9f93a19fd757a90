"""Real servers and clusters on loopback, and load to send them."""
