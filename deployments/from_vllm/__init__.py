"""Takes the command lines and settings that were written for vLLM."""
