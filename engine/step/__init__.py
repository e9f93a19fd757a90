"""What the scheduler and the device say to each other: plain data, and the executor between."""
