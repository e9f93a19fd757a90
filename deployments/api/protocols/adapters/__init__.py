"""vLLM's routes that add and remove LoRA adapters."""
