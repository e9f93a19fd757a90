"""`rayloom check`: whether the engine works on this machine, and how fast. It starts no Ray."""
