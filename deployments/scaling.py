"""How many replicas a deployment needs. `deployments.scaling:by_load` is a public import path.

Serve's own policy counts handle calls, and our work does not travel by those.
"""

from typing import Any

from ray.serve.config import AutoscalingContext

# The statistic that each replica reports: its own kind of load, as a multiple of its target.
LOAD = "load"


def by_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve rounds the answer up, and applies the delays and the bounds."""
    loads = (context.aggregated_metrics or {}).get(LOAD, {})
    needed = sum(loads.values())
    if not loads or len(loads) < context.current_num_replicas:
        # A replica that has not reported yet may be carrying the load that seems to have gone.
        needed = max(needed, context.target_num_replicas)
    return needed, {}
