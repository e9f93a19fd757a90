"""What `rayloom serve` adds to the app: a Ray of its own, watched over and stopped cleanly."""
