"""The operations that differ between devices."""
