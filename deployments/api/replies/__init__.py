"""From a job's deltas to the bytes of its reply."""
