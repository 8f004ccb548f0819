"""Counters that outlive an engine's restarts, and each process's memory over time."""

import collections
import statistics

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

_OF_TIERS = ("host_seals", "storage_seals")


def scrape(url, name):
    """The samples of one Prometheus series."""
    text = httpx.get(f"{url}/metrics", trust_env=False, verify=False, timeout=30).text
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples if sample.name == name]


class Counters:
    """Summed over ranks and restarts. `read` must be called before each of those."""

    def __init__(self, lab, agent):
        self._lab = lab
        self._agent = agent
        self._lives = {}

    def read(self):
        reader, lives = self._lab.roles[-1], []
        for rank in (rank for rank in self._agent.status()["engines"] if rank["counters"]):
            # Ranks that are forked from one process have its start.
            counters, life = rank["counters"], (rank["started"], rank["role"], rank["rank"])
            groups = {name: counters["checks"].get(name, {}) for name in _OF_TIERS}
            if rank["role"] == reader:
                groups |= {"total": counters["totals"], "handoff": counters["handoffs"]}
                groups["ownership"] = counters["checks"]["ownership"]
                lives.append(life)
            self._lives[life] = collections.Counter(
                {(group, key): n for group, counts in groups.items() for key, n in counts.items()}
            )
        retracted = scrape(self._lab.url(reader), "sglang:num_retracted_requests_total")
        self._lives[max(lives)]["total", "retractions"] = int(sum(s.value for s in retracted))

    def of(self, group):
        summed = sum(self._lives.values(), collections.Counter())
        return collections.Counter({key[1]: n for key, n in summed.items() if key[0] == group})


class Memory:
    """Anonymous resident memory, of the agent and of each process that runs hooks."""

    def __init__(self, lab, agent):
        self._lab = lab
        self._agent = agent
        self._samples = collections.defaultdict(list)

    def sample(self):
        pids = {"agent": self._agent.process.pid}
        schedulers = {rank["role"]: rank["pid"] for rank in self._agent.status()["engines"]}
        for role in self._lab.roles:
            pids[f"{role} scheduler"] = schedulers[role]
            pids[f"{role} server"] = self._lab.processes[role].pid
        for name, pid in pids.items():
            used = psutil.Process(pid).memory_info()
            self._samples[name].append((used.rss - used.shared) / 1e6)

    def megabytes(self):
        """Process -> the medians of the second and the last quarter. The first warms up."""
        return {
            name: tuple(
                statistics.median(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4])
                for n in (1, 3)
            )
            for name, samples in self._samples.items()
        }
