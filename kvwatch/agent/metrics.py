"""Prometheus metrics, computed from the agent's state at each scrape."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvwatch.agent import canary_metrics, status, switch_metrics
from kvwatch.agent.ranks import LIVE, STOPPED
from kvwatch.agent.service import Agent
from kvwatch.core.findings import Kind
from kvwatch.core.modes import Mode
from kvwatch.core.reports import ACTIVE, FAILED, PASSED, Check, EngineReport, Gauge, Handoff, Total
from kvwatch.preflight.results import Status

_RANK = ("model", "engine", "role", "rank")
# Metric -> the engine fact behind it, and its help.
_SIZES = {
    "kv_pool_tokens": ("pool_tokens", "Tokens that the KV pool holds."),
    "context_length_tokens": ("context_length", "The model's context length."),
    "input_limit_tokens": ("input_limit", "The longest prompt that the engine admits."),
    "page_size_tokens": ("page_size", "Tokens in one page."),
}
_DECODE_TOTALS = {
    Total.RESERVED_TOKENS: ("transfer_reserved_tokens", "Tokens reserved for stamped handoffs."),
    Total.WRITTEN_TOKENS: ("transfer_written_tokens", "Reserved tokens that prefill sent."),
    Total.RESERVED_PAGES: ("transfer_reserved_pages", "Pages reserved for stamped handoffs."),
    Total.WRITTEN_PAGES: ("transfer_written_pages", "Reserved pages that prefill sent."),
    Total.UNWRITTEN_PAGES: ("unwritten_pages", "Reserved pages that lacked some of their tokens."),
    Total.MID_TRANSFER_ABORTS: ("mid_transfer_aborts", "Requests aborted during their transfer."),
    Total.UNSAFE_RELEASES: ("unsafe_releases", "Releases with a remote write unacknowledged."),
}
_GAUGES = {
    Gauge.LATE_WRITE_DELAY_STEPS: "The most steps until a write to a sealed page is found.",
    Gauge.LATE_WRITE_DELAY_SECONDS: "The same in seconds, at the pace of recent steps.",
}


def _gauge(name: str, text: str, labels: Sequence[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvwatch_{name}", text, labels=labels)


def _counter(name: str, text: str, labels: Sequence[str]) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvwatch_{name}", text, labels=labels)


def _labels(report: EngineReport, *more: str) -> list[str]:
    facts = report.facts
    return [facts.model, facts.engine, facts.role, str(facts.rank), *more]


class AgentCollector(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def collect(self) -> Iterator[Metric]:
        reports = [rank.report for rank in self._agent.ranks.all() if rank.state != STOPPED]
        yield from self._switch()
        yield from switch_metrics.collect(self._agent)
        yield from canary_metrics.collect(self._agent.canary)
        yield from self._preflight()
        yield from self._sizes(reports)
        yield from self._health(reports)
        yield from _requests([report for report in reports if report.facts.leader])
        yield from _checksums([report for report in reports if report.facts.role == "decode"])
        yield from _checks(reports)

    def _switch(self) -> Iterator[Metric]:
        agent = self._agent
        findings = _counter("findings", "Findings stored, by kind.", ["kind"])
        for kind in Kind:
            findings.add_metric([kind.value], agent.finding_counts[kind.value])
        disabled = _gauge("model_disabled", "1 while the model is latched off.", ["model"])
        for model in agent.models():
            disabled.add_metric([model], agent.switch.is_disabled(model))
        modes = _gauge("mode", "1 for the mode in force.", ["mode"])
        for mode in Mode:
            modes.add_metric([mode.value], mode is agent.mode_of())
        yield from (findings, disabled, modes)

    def _preflight(self) -> Iterator[Metric]:
        vetting, labels = self._agent.vetting, _RANK[:3]
        worst: dict[str, dict[str, Status]] = {}
        for result in sorted(vetting.results, key=lambda r: list(Status).index(r.status)):
            for name in result.engines:
                worst.setdefault(name, {})[result.check] = result.status
        results = _gauge("preflight", "1 for a check's result.", [*labels, "check", "result"])
        held = _gauge("engine_held", "1 while /readyz holds a new engine back.", labels)
        held_names = {engine.name for engine in vetting.held}
        for engine in vetting.engines:
            names = [engine.model, engine.name, engine.role]
            held.add_metric(names, engine.name in held_names)
            for check, found in worst.get(engine.name, {}).items():
                for option in Status:
                    results.add_metric([*names, check, option.value], option is found)
        yield from (results, held)

    def _sizes(self, reports: list[EngineReport]) -> Iterator[Metric]:
        hookless = status.unreported(self._agent)
        for name, (fact, text) in _SIZES.items():
            family = _gauge(name, text, _RANK)
            for report in reports:
                family.add_metric(_labels(report), getattr(report.facts, fact))
            for engine in hookless:
                if (value := getattr(engine, fact)) is not None:
                    labels = [engine.model, engine.name, engine.role, ""]
                    family.add_metric(labels, value)
            yield family

    def _health(self, reports: list[EngineReport]) -> Iterator[Metric]:
        up = _gauge("engine_up", "1 while the rank reports, 0 once it has gone silent.", _RANK)
        for rank in self._agent.ranks.all():
            if rank.state != STOPPED:
                up.add_metric(_labels(rank.report), rank.state == LIVE)
        active = _gauge("check_active", "1 if the rank can run the check.", [*_RANK, "check"])
        errors = _counter("hook_errors", "Exceptions caught inside the hooks.", _RANK)
        lost = _counter("lost_events", "Findings that the rank had no room for.", _RANK)
        for report in reports:
            for check, state in report.coverage.items():
                active.add_metric(_labels(report, check), state == ACTIVE)
            errors.add_metric(_labels(report), sum(report.counters.hook_errors.values()))
            lost.add_metric(_labels(report), report.counters.totals.get(Total.LOST_EVENTS.value, 0))
        yield from (up, active, errors, lost)


def _requests(leaders: list[EngineReport]) -> Iterator[Metric]:
    """From one rank of each attention group, so that a sum counts each request once."""
    decoding = [report for report in leaders if report.facts.role == "decode"]
    for total, (name, text) in _DECODE_TOTALS.items():
        family = _counter(name, text, _RANK)
        for report in decoding:
            family.add_metric(_labels(report), report.counters.totals.get(total.value, 0))
        yield family
    handoffs = _counter("handoffs", "Handoffs that reached decode, by result.", [*_RANK, "result"])
    for report in decoding:
        for result in Handoff:
            count = report.counters.handoffs.get(result.value, 0)
            handoffs.add_metric(_labels(report, result.value), count)
    yield handoffs


def _checksums(decoding: list[EngineReport]) -> Iterator[Metric]:
    """From every rank, as each holds its own bytes."""
    checksums = _counter("checksums", "KV checksums, by result.", [*_RANK, "result"])
    for report in decoding:
        outcomes = report.counters.checks.get(Check.CHECKSUM.value, {})
        matched, mismatched = outcomes.get(PASSED, 0), outcomes.get(FAILED, 0)
        checksums.add_metric(_labels(report, "match"), matched)
        checksums.add_metric(_labels(report, "mismatch"), mismatched)
        rest = sum(outcomes.values()) - matched - mismatched
        checksums.add_metric(_labels(report, "skipped"), rest)
    yield checksums


def _checks(reports: list[EngineReport]) -> Iterator[Metric]:
    ran = _counter("checks", "Requests checked, by result.", [*_RANK, "check", "result"])
    skipped = _counter("checks_skipped", "Checks that did not run.", [*_RANK, "check", "reason"])
    for report in reports:
        for check, counts in report.counters.checks.items():
            for outcome in sorted({*counts, PASSED, FAILED}):
                family = ran if outcome in (PASSED, FAILED) else skipped
                family.add_metric(_labels(report, check, outcome), counts.get(outcome, 0))
    yield from (ran, skipped)
    for gauge, text in _GAUGES.items():
        values = _gauge(gauge.value, text, _RANK)
        for report in reports:
            if gauge.value in report.gauges:
                values.add_metric(_labels(report), report.gauges[gauge.value])
        yield values
