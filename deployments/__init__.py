"""The Serve application: the only code that knows Ray or HTTP."""
