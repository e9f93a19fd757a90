"""Catalogues: lists of items to choose from. Nothing here loads transformers or torch."""
