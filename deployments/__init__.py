"""The Serve application: the only code that knows Ray or HTTP."""

from deployments import own_imports

own_imports.claim()
