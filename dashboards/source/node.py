"""One node's pools, handoffs, checks, cost and GPUs."""

from dashboards.source.panels import (
    AGENT,
    ANY_IS_BAD,
    ANY_WARNS,
    BELOW_ZERO_IS_BAD,
    FAILS,
    frame,
    graph,
    increase,
    listing,
    of,
    rate,
    states,
)

_GPU = "{{instance}} GPU {{gpu}}"


def _pool():
    return [
        graph(
            "Pool against context",
            "A pool below the context length cannot hold the longest prompt. Smallest rank shown.",
            "locale",
            {
                "pool {{engine}} {{role}}": f"min by (engine, role) ({of('kv_pool_tokens')})",
                "context {{model}}": f"max by (model) ({of('context_length_tokens')})",
            },
        ),
        graph(
            "Pool in use",
            "Held by requests or the prefix cache, on the fullest rank.",
            "percentunit",
            {
                "{{engine}} {{role}}": "max by (engine, role) "
                f"({of('kv_pool_used_tokens')} / {of('kv_pool_tokens')})"
            },
        ),
        listing(
            "Engines",
            "Headroom is the pool less the context length. `kvwatch check` explains the rest.",
            {
                "Headroom (tokens)": (
                    f"min by (model, engine, role) ({of('kv_pool_headroom_tokens')})",
                    "locale",
                    BELOW_ZERO_IS_BAD,
                ),
                "Unwatched": (
                    f"1 - min by (model, engine, role) ({of('engine_watched')})",
                    "bool_yes_no",
                    ANY_WARNS,
                ),
                "Failed preflight checks": (
                    "sum by (model, engine, role) (max by (model, engine, role, check) "
                    f"({of('preflight', FAILS)}))",
                    "none",
                    ANY_IS_BAD,
                ),
            },
        ),
    ]


def _handoffs():
    def per_engine(unit):
        return {
            f"{what} {{{{engine}}}}": f"sum by (engine) ({rate(f'transfer_{what}_{unit}_total')})"
            for what in ("reserved", "written")
        }

    return [
        graph(
            "Reserved against written tokens",
            "The lines must coincide. A gap is KV that decode would read and prefill never sent.",
            "cps",
            per_engine("tokens"),
        ),
        graph(
            "Reserved against written pages",
            "`unwritten` counts pages that lacked any of their tokens, and must stay at zero.",
            "cps",
            per_engine("pages")
            | {"unwritten {{engine}}": f"sum by (engine) ({rate('unwritten_pages_total')})"},
        ),
        graph(
            "Checksums",
            "Of every rank's own bytes. A mismatch points at the link or at a GPU.",
            "cps",
            {"{{result}}": f"sum by (result) ({rate('checksums_total')})"},
        ),
        graph(
            "Verified against skipped",
            "Requests by check. A skipped check is shown with its reason.",
            "reqps",
            {
                "{{role}} {{check}} {{result}}{{reason}}": (
                    f"sum by (role, check, result) ({rate('checks_total')})"
                    f" or sum by (role, check, reason) ({rate('checks_skipped_total')})"
                )
            },
        ),
        states(
            "Coverage",
            "Whether every rank can run each check. `kvwatch status` gives the reasons.",
            "{{engine}} {{check}}",
            f"min by (engine, check) ({of('check_active')})",
            [("off", "orange"), ("active", "green")],
            24,
        ),
    ]


def _cost():
    share = (
        f"{rate('hook_busy_seconds_total')}"
        f" / ignoring (hook) group_left () ({rate('hook_timed_seconds_total')} > 0)"
    )
    return [
        graph(
            "Time in the hooks",
            "The share of wall time, on the busiest rank. It includes waits for other ranks.",
            "percentunit",
            {"{{engine}}": f"max by (engine) (sum without (hook) ({share}))"},
            6,
        ),
        graph(
            "Time by hook",
            "The same, for each hook.",
            "percentunit",
            {"{{hook}}": f"max by (hook) ({share})"},
            6,
        ),
        graph(
            "Agent's CPU",
            "As a share of one core.",
            "percentunit",
            {
                "{{instance}}": f"rate(process_cpu_seconds_total{{{AGENT}}}[$__rate_interval])"
                f" and on (job, instance) {of('agent_info', scope=AGENT)}"
            },
            6,
        ),
        graph(
            "Agent's memory",
            "Resident, without the NVML reader.",
            "bytes",
            {
                "{{instance}}": f"process_resident_memory_bytes{{{AGENT}}}"
                f" and on (job, instance) {of('agent_info', scope=AGENT)}"
            },
            6,
        ),
    ]


def _gpus():
    def gpu(metric):
        return of(f"gpu_{metric}", scope=AGENT)

    faulty = f"max by (instance, gpu) ({gpu('fault')})"
    return [
        states(
            "GPU health",
            "A finding during a fault may be the hardware's. The alert names the fault.",
            _GPU,
            faulty,
            [("healthy", "green"), ("fault", "red")],
        ),
        listing(
            "Ranks and their GPUs",
            "Which engine process runs on which device.",
            {
                "Fault": (
                    f"max by (instance, gpu, engine, rank) ({of('gpu_engine_info')})"
                    f" * on (instance, gpu) group_left () {faulty}",
                    "bool_yes_no",
                    ANY_IS_BAD,
                )
            },
            12,
        ),
        graph(
            "GPU memory",
            "In use, as a share of the whole.",
            "percentunit",
            {_GPU: f"{gpu('memory_used_bytes')} / {gpu('memory_total_bytes')}"},
            8,
        ),
        graph(
            "ECC errors and Xid events",
            "New ECC errors, and the Xids of the last 5 minutes. A corrected error harms no data.",
            "none",
            {
                f"{_GPU} {{{{type}}}}": increase("gpu_ecc_errors_total", scope=AGENT),
                f"{_GPU} Xid {{{{xid}}}}": (
                    f"{gpu('xid_events_total')} - ({gpu('xid_events_total')} offset 5m"
                    f" or 0 * {gpu('xid_events_total')}) >= 0"
                ),
            },
            8,
        ),
        graph(
            "Remapped rows and retired pages",
            "Memory that each GPU has set aside.",
            "none",
            {_GPU: f"{gpu('remapped_rows')} or {gpu('retired_pages')}"},
            8,
        ),
    ]


def build():
    rows = {"Pool": _pool(), "Handoffs and checks": _handoffs(), "Cost": _cost(), "GPUs": _gpus()}
    return frame("Node", __doc__, rows)
