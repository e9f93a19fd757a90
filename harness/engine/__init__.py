"""Engines that run in the calling process, with no Ray."""
