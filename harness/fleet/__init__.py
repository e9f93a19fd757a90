"""A whole app in simulated time: the product's own ingress side, with stand-ins for the GPUs."""
