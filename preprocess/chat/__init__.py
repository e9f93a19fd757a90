"""From a chat as a client sends it to one that the model's own template renders whole."""
