"""`deployments.api.edge.middlewares` is a public import path, which released Serve configs name."""

from rayloom.edge import middlewares as middlewares
