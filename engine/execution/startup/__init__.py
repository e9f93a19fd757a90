"""From a config to a warm runner: the device, its kernels, and how its memory is spent."""
