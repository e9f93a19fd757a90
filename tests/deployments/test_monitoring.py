"""The dashboard and the alert rules name only series and labels that `/metrics` has."""

import json
import re
from collections import defaultdict

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deployments.metrics.catalogue import METRICS
from deployments.metrics.exposition import render
from harness.serving.server import ROOT

DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
[RULES] = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())["groups"]
# Each query, and the text that is filled in from its result.
QUERIES = [
    *(
        (one["expr"], one["legendFormat"])
        for panel in DASHBOARD["panels"]
        for one in panel["targets"]
    ),
    *((rule["expr"], rule["annotations"]["summary"]) for rule in RULES["rules"]),
    *((one["query"], "") for one in DASHBOARD["templating"]["list"] if one["type"] == "query"),
]


@pytest.fixture(scope="module")
def labels_by_series():
    totals = {("m@1", (name, metric.label)): 1 for name, metric in METRICS.items() if metric.label}
    found = defaultdict(set, up={"job"})  # Prometheus's own
    for family in text_string_to_metric_families(render(totals, ["m"], {"m@1": 100}).decode()):
        for sample in family.samples:
            found[sample.name] |= sample.labels.keys()
    return dict(found)


@pytest.mark.parametrize(("query", "text"), QUERIES)
def test_a_query(query, text, labels_by_series):
    series = set(re.findall(r"\b(?:\w+:\w+|up)\b", query))
    assert series
    assert series <= labels_by_series.keys()
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
    matched = set(re.findall(r'(\w+)=~?"', query))
    assert grouped | matched <= set().union(*map(labels_by_series.get, series))
    assert set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text)) <= grouped
