"""`rayloom run-batch`. It knows a server only through HTTP."""
