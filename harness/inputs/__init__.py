"""Requests and files that are large, deep or past a limit."""
