"""Writes every generated file: `make generate`."""

import json
import textwrap
from pathlib import Path

import yaml

from kvwatch.lab.process import uv
from tools import metrics_reference

ROOT = Path(__file__).parents[1]


def dashboards() -> dict[str, str]:
    """In an environment of their own, as Grafana's library needs a newer Python than kvwatch."""
    boards = json.loads(
        uv(
            *("run", "--quiet", "--no-project", "--isolated", "--directory", ROOT),
            *("--python", ">=3.11", "--with-requirements", "requirements/dashboards.txt"),
            *("python", "-m", "dashboards.source"),
        )
    )
    files = {
        f"dashboards/{board['uid'].removeprefix('kvwatch-')}.json": json.dumps(board, indent=2)
        for board in boards
    }
    files["kvwatch/grafana/dashboards.json"] = json.dumps(boards, separators=(",", ":"))
    return {name: f"{content}\n" for name, content in files.items()}


def prometheus_rule() -> str:
    head = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "kvwatch"},
    }
    rules = (ROOT / "alerts/rules.yml").read_text(encoding="utf-8")
    spec = textwrap.indent(rules[rules.index("groups:") :], "  ")
    note = "# Generated from alerts/rules.yml by `make generate`."
    return f"{note}\n{yaml.safe_dump(head)}spec:\n{spec}"


def reference() -> str:
    mark = "<!-- The rest is generated from the code by `make generate`. -->\n"
    written = (ROOT / "docs/reference.md").read_text(encoding="utf-8").partition(mark)[0]
    return f"{written}{mark}\n{metrics_reference.section()}"


def files() -> dict[str, str]:
    return dashboards() | {
        "deploy/kubernetes/prometheus-rule.yaml": prometheus_rule(),
        "docs/reference.md": reference(),
    }


if __name__ == "__main__":
    for name, content in files().items():
        (ROOT / name).write_text(content, encoding="utf-8")
