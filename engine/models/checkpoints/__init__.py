"""A model's files, from a folder or from the hub: its config and its tensors."""
