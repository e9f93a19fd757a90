"""The LoRA adapters that a request can name, as an ingress replica knows them."""
