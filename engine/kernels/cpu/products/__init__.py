"""Matrix products, on weights that are packed once in the order in which they are read."""
