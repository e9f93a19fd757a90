"""Token ids to text. Nothing here may import torch."""
