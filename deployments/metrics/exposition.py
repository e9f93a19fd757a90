"""The app's totals as Prometheus text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric as MetricFamily
from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from deployments.metrics.catalogue import (
    METRICS,
    OF_EACH_VERSION,
    OF_THE_WHOLE_APP,
    SUM,
    Metric,
    ModelKey,
    Part,
)


def render(
    totals: Mapping[ModelKey, float],
    model_names: Sequence[str],
    shares: Mapping[str, float] | None = None,
) -> bytes:
    """`shares` has each model with a `model_version`, under its config's `label`."""
    return generate_latest(_Totals(totals, model_names, shares or {}))


class _Totals(Collector):
    def __init__(
        self,
        totals: Mapping[ModelKey, float],
        model_names: Sequence[str],
        shares: Mapping[str, float],
    ) -> None:
        self._model_names, self._shares = model_names, shares
        # What belongs to no one model has the only model's name, or else an empty one.
        self._app_name = model_names[0] if len(model_names) == 1 else ""
        # Values are kept by metric and model, and then by the rest of the key.
        self._values: dict[tuple[str, str], Counter[Part]] = defaultdict(Counter)
        for (model, (name, part)), value in totals.items():
            if model and model not in model_names:
                self._values[name, model].update({part: value})
                # A version that has been removed still counts, so that no total falls.
                model = model.rpartition("@")[0] or model
            self._values[name, model or self._app_name].update({part: value})
        for label, share in shares.items():
            self._values["rayloom:version_share", label].update({"": share})
        for model in model_names:
            blocks, used = (
                self._values[f"rayloom:kv_blocks{end}", model][""] for end in ("", "_used")
            )
            self._values["vllm:kv_cache_usage_perc", model].update({"": used / max(blocks, 1)})

    def collect(self) -> Iterator[MetricFamily]:
        for name, metric in METRICS.items():
            family = MetricFamily(name, metric.meaning, metric.kind)
            for labels, values in self._series_of(name, metric):
                _add_samples(family, metric, labels, values)
            yield family

    def _series_of(
        self, name: str, metric: Metric
    ) -> Iterator[tuple[dict[str, str], Counter[Part]]]:
        if name.startswith("rayloom:version_"):
            for label in self._shares:
                model, _, version = label.rpartition("@")
                values = self._values[OF_EACH_VERSION.get(name, name), label]
                yield {"model_name": model, "version": version}, values
            return
        owners = [self._app_name] if name in OF_THE_WHOLE_APP else [*self._model_names]
        # A labelled metric has a series only for what has been counted.
        for model in dict.fromkeys(owners + [self._app_name] * bool(metric.label)):
            yield {"model_name": model}, self._values[name, model]


def _add_samples(
    family: MetricFamily, metric: Metric, labels: dict[str, str], values: Counter[Part]
) -> None:
    # vLLM's dashboards expect an engine label. All of a model's engines report as engine 0.
    name, labels = family.name, labels | {"engine": "0"}
    counted = (part[0] if isinstance(part, tuple) else str(part) for part in values)
    for label in dict.fromkeys(counted) if metric.label else [""]:
        names = metric.label.split(",") if metric.label else []
        own = labels | dict(zip(names, label.split(","), strict=False))
        if metric.kind != "histogram":
            family.add_sample(name + "_total" * (metric.kind == "counter"), own, values[label])
            continue
        edges = [*map(str, metric.bounds), "+Inf"]
        parts: list[str | int] = [*range(len(edges)), SUM]
        *counts, total = (values[(label, part) if label else part] for part in parts)
        for edge, count in zip(edges, accumulate(counts), strict=True):
            family.add_sample(f"{name}_bucket", own | {"le": edge}, count)
        family.add_sample(f"{name}_count", own, sum(counts))
        family.add_sample(f"{name}_sum", own, total)
