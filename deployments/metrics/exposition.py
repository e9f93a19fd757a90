"""The app's totals as Prometheus text."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import Metric as Family
from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from deployments.metrics.catalogue import METRICS
from deployments.metrics.tally import SUM, Key


def render(totals: dict[Key, float], model_name: str) -> bytes:
    blocks, used = (totals.get((f"rayloom:kv_blocks{end}", ""), 0) for end in ("", "_used"))
    usage: dict[Key, float] = {("vllm:kv_cache_usage_perc", ""): used / max(blocks, 1)}
    return generate_latest(_Totals(totals | usage, model_name))


class _Totals(Collector):
    def __init__(self, totals: dict[Key, float], model_name: str) -> None:
        self._totals = totals
        # vLLM's dashboards expect an engine label. The whole app reports as engine 0.
        self._labels = {"model_name": model_name, "engine": "0"}

    def collect(self) -> Iterator[Family]:
        for name, metric in METRICS.items():
            family = Family(name, metric.meaning, metric.kind)
            values = {part: value for (owner, part), value in self._totals.items() if owner == name}
            if metric.kind == "histogram":
                edges = [*map(str, metric.bounds), "+Inf"]
                counts = list(accumulate(values.get(index, 0) for index in range(len(edges))))
                for edge, count in zip(edges, counts, strict=True):
                    family.add_sample(f"{name}_bucket", self._labels | {"le": edge}, count)
                family.add_sample(f"{name}_count", self._labels, counts[-1])
                family.add_sample(f"{name}_sum", self._labels, values.get(SUM, 0))
            else:
                sample = f"{name}_total" if metric.kind == "counter" else name
                for part, value in (values if metric.label else {"": 0} | values).items():
                    extra = {metric.label: str(part)} if metric.label else {}
                    family.add_sample(sample, self._labels | extra, value)
            yield family
