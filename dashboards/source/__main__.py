"""Prints the dashboards as one JSON list. `make generate` writes it to the files."""

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.source import canary, fleet, node

print(
    JSONEncoder(sort_keys=True).encode([board.build().build() for board in (fleet, node, canary)])
)
