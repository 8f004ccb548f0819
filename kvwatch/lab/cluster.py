"""Prefill and decode nodes and their router, or a single-node server, on loopback."""

import collections
import json
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from kvwatch.core.folder import write_atomically
from kvwatch.core.messages import InputError
from kvwatch.engines.model import UNIFIED
from kvwatch.lab import environment, models, tiers
from kvwatch.lab.faults import VICTIM, Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import HOST, Process, Progress, free_port, inherited_env, wait_until
from kvwatch.lab.ranks import Ranks
from kvwatch.lab.speculation import Speculation
from kvwatch.lab.tiers import Tier
from kvwatch.support.releases import NEWEST

MODEL = "smol"
ROLES = ("prefill", "decode")
_START_TIMEOUT_S = 600
TRANSPORT_PACKAGES = {"mooncake": (), "nixl": ("nixl==1.5.2", "nixl-cu13==1.5.2")}
# The router's launcher imports SGLang where it can, for tracing alone, which takes ten seconds.
_ROUTER = (
    "import runpy, sys; sys.modules['sglang'] = None;"
    " runpy.run_module('sglang_router.launch_router', run_name='__main__')"
)


@dataclass(frozen=True)
class LabSpec:
    """The defaults are the incident: a prefill pool shorter than the context, on 0.5.19."""

    sglang: str = "0.5.19"
    # What it says it is, as a nightly or a fork would.
    claimed_version: str | None = None
    context_length: int = 2048
    prefill_pool: int = 768
    decode_pool: int = 2560
    page_size: int = 1
    ranks: Ranks = field(default_factory=Ranks)
    # Where they differ from prefill's.
    decode_ranks: Ranks | None = None
    # One ordinary server, with the decode pool's size, in place of all three processes.
    single_node: bool = False
    model: Model = Model.SMOL
    speculation: Speculation | None = None
    tiers: tuple[Tier, ...] = ()
    transport: str = "mooncake"
    hooks: bool = True
    mode: str | None = None
    checksum: str | None = None
    # With one folder the lab is one host. With a folder per role it stands for two.
    folder_per_role: bool = False
    # Engines fork their subprocesses and pause when they wait, which real ones do not.
    saves_cpu: bool = False
    # Extra flags: for both engines, for decode alone, and for the router.
    engine_args: tuple[str, ...] = ()
    decode_args: tuple[str, ...] = ()
    router_args: tuple[str, ...] = ()
    engine_env: Mapping[str, str] = field(default_factory=dict)

    def ranks_of(self, role: str) -> Ranks:
        return self.decode_ranks if self.decode_ranks and role == "decode" else self.ranks

    def check(self) -> None:
        is_split = any(self.ranks_of(role).is_split for role in ROLES)
        has_state = self.model in models.WITH_STATE
        if (self.speculation or self.tiers or is_split or has_state) and self.sglang != NEWEST:
            raise InputError(f"the lab runs this only on SGLang {NEWEST}: add --sglang {NEWEST}")
        if self.speculation:
            self.speculation.check(self.model, single_node=self.single_node)
        tiers.check(self.tiers, single_node=self.single_node)


class Lab:
    """A context manager. Without `folder`, logs go to a temporary one that only errors keep."""

    def __init__(self, spec: LabSpec, progress: Progress, folder: Path | None = None) -> None:
        spec.check()
        self.spec = spec
        self._progress = progress
        self._environment = environment.build(spec.sglang, progress)
        self._temporary = folder is None
        self.folder = (folder or Path(tempfile.mkdtemp(prefix="kvwatch-lab-"))).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.roles = (UNIFIED,) if spec.single_node else ROLES
        self.ports = {name: free_port() for name in (*self.roles, "router", "store")}
        if spec.single_node:
            self.ports["router"] = self.ports[UNIFIED]
        self.processes: dict[str, Process] = {}
        self._pools = dict.fromkeys(self.roles, spec.decode_pool) | {"prefill": spec.prefill_pool}
        self._bootstrap_ports: dict[str, int] = collections.defaultdict(free_port)
        self._routed: tuple[str, ...] = self.roles
        self._overlays: dict[bool, Path] = {}
        self.inject(None)

    def __enter__(self) -> "Lab":
        try:
            if Tier.MOONCAKE in self.spec.tiers:
                master = tiers.store_command(self._environment.python, self.ports["store"])
                self._launch("store", master)
            self.start(*self.roles)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for process in self.processes.values():
            process.kill()
        if self._temporary and not isinstance(error, Exception):
            shutil.rmtree(self.folder, ignore_errors=True)

    def url(self, name: str = "router") -> str:
        return f"http://{HOST}:{self.ports[name]}"

    def kvwatch_dir(self, role: str = "decode") -> Path:
        return self.folder / (f"kvwatch-{role}" if self.spec.folder_per_role else "kvwatch-node")

    def inject(
        self,
        fault: Fault | None,
        role: str | None = None,
        rank: int | None = None,
        delay_s: float = 0,
        victims: str = VICTIM,
    ) -> None:
        """Set the fault from now on, in one role or in all, on one tensor-parallel rank or on all.

        `delay_s` holds up each copy of the prefill node that `role` names, or of all, as a
        congested link would. `victims` is how their ids begin: "" makes every request one.
        """
        setting = {"fault": fault, "role": role, "rank": rank}
        content = json.dumps(setting | {"delay_s": delay_s, "victims": victims}).encode()
        write_atomically(self.folder / "fault.json", content, durable=False)

    def check(self) -> None:
        for process in self.processes.values():
            process.check()

    def start(self, *roles: str, hooks: bool | None = None) -> None:
        """Start or restart these engines and a fresh router, and wait until all are ready."""
        for name in (*roles, "router"):
            if name in self.processes:
                self.processes.pop(name).kill()
        python = self.python(hooks)
        self._progress(f"Starting SGLang {self.spec.sglang} ({', '.join(roles) or 'router'})")
        began = time.monotonic()
        for role in roles:
            # Behind an address that it knows, decode would go on calling the dead process's ports.
            self._bootstrap_ports[role] = free_port()
            self._launch(role, [python, *self._engine_arguments(role)])
        for name in roles if self.spec.single_node else (*roles, "router"):
            if name == "router":
                self._launch(name, [python, *self._router_arguments()])
            self._wait_for(name)
            self._progress(f"{name} is up at {self.url(name)} ({time.monotonic() - began:.0f} s)")

    def python(self, hooks: bool | None = None) -> Path:
        """The engines' interpreter."""
        hooks = self.spec.hooks if hooks is None else hooks
        if hooks not in self._overlays:
            folder = self.folder / ("venv-hooks" if hooks else "venv-bare")
            shutil.rmtree(folder, ignore_errors=True)
            base, packages = self._environment.python, TRANSPORT_PACKAGES[self.spec.transport]
            self._overlays[hooks] = environment.overlay(folder, base, packages, hooks=hooks)
        return self._overlays[hooks]

    def _launch(self, name: str, command: list[str | Path]) -> None:
        log = self.folder / f"{name}.log"
        self.processes[name] = Process(name, command, self.variables(name), log)

    def _wait_for(self, name: str) -> None:
        def ready() -> bool:
            self.check()
            # The Rust server logs nothing when it is ready without a warm-up.
            if name in self._pools and "SGLANG_RUST_SERVER" not in self.spec.engine_env:
                return "fired up" in self.processes[name].output()
            path = "/health" if name in self._pools else "/readiness"
            try:
                return httpx.get(self.url(name) + path, trust_env=False).is_success
            except httpx.TransportError:
                return False

        wait_until(ready, f"{name} to start; see {self.processes[name].log}", _START_TIMEOUT_S)

    def options(self, name: str) -> dict[str, object]:
        spec, role = self.spec, _role(name)
        options = {
            "served-model-name": MODEL,
            "device": "cpu",
            "dtype": _fast_dtype(),
            "host": HOST,
            "port": self.ports[name],
            "nccl-port": free_port(),
            "context-length": spec.context_length,
            "max-total-tokens": self._pools[name],
            "page-size": spec.page_size,
            "max-running-requests": 16 * spec.ranks.dp,
            **models.options(spec.model, self._environment.model, self.folder),
        }
        if spec.speculation:
            options |= spec.speculation.options(role, options, self.folder)
        if role != UNIFIED:
            options["disaggregation-mode"] = role
            options["disaggregation-transfer-backend"] = spec.transport
            options["disaggregation-bootstrap-port"] = self._bootstrap_ports[name]
        return options

    def _engine_arguments(self, name: str) -> list[str]:
        spec = self.spec
        flags = [f"--{option}={value}" for option, value in self.options(name).items()]
        flags += spec.ranks_of(_role(name)).flags()
        if spec.tiers:
            flags += tiers.flags(spec.tiers, _role(name), self.folder, self.ports["store"])
        flags += ["--enable-metrics", "--sleep-on-idle", *spec.engine_args]
        if _role(name) == "decode":
            backup = "host_pool" if Tier.HOST_RECEIVE in spec.tiers else "cpu_tensor"
            flags += [f"--disaggregation-decode-retraction-backup={backup}", *spec.decode_args]
        return ["-m", "sglang.launch_server", *flags]

    def _router_arguments(self) -> list[str]:
        workers = []
        for name in self._routed:
            workers += [f"--{_role(name)}", self.url(name)]
            workers += [str(self._bootstrap_ports[name])] if _role(name) == "prefill" else []
        return [
            *("-c", _ROUTER, "--pd-disaggregation", *workers),
            *("--host", HOST, "--port", str(self.ports["router"])),
            *("--prometheus-host", HOST, "--prometheus-port", str(free_port())),
            *self.spec.router_args,
        ]

    def variables(self, name: str) -> dict[str, str]:
        spec = self.spec
        env = inherited_env() | {
            "PYTHONUNBUFFERED": "1",
            # The first start compiles the few modules that are used, for all later ones.
            "PYTHONDONTWRITEBYTECODE": "",
            "LD_LIBRARY_PATH": self._environment.library_path,
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            # Without this SGLang finds its own address by way of a public one.
            "SGLANG_HOST_IP": HOST,
            "GLOO_SOCKET_IFNAME": "lo",
            "MC_TCP_BIND_ADDRESS": HOST,
            "MC_FORCE_TCP": "1",
            "MOONCAKE_PROTOCOL": "tcp",
            "UCX_TLS": "tcp,self",
            "UCX_NET_DEVICES": "lo",
            # Before 1.0.1 it records a CUDA event.
            "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": str(int(spec.sglang == NEWEST)),
            "KVWATCH_DIR": str(self.kvwatch_dir(name)),
            "KVWATCH_LAB_NAME": name,
            "KVWATCH_LAB_FAULT_FILE": str(self.folder / "fault.json"),
        }
        if spec.saves_cpu:
            env["KVWATCH_LAB_SAVES_CPU"] = "1"
        if spec.mode:
            env["KVWATCH_MODE"] = spec.mode
        if spec.checksum:
            env["KVWATCH_CHECKSUM"] = spec.checksum
        if spec.speculation:
            env |= {"KVWATCH_LAB_SPECULATES": spec.speculation.value, "TORCHDYNAMO_DISABLE": "1"}
        if spec.tiers:
            env["KVWATCH_LAB_HAS_TIERS"] = "1"
        if Tier.HOST_RECEIVE in spec.tiers:
            env["KVWATCH_LAB_RECEIVES_ON_HOST"] = "1"
        if spec.page_size > 1 or spec.speculation or spec.model in models.WITH_STATE:
            env["TRITON_INTERPRET"] = "1"
        if spec.model in models.LIVELY:
            env["KVWATCH_LAB_SCALES_WEIGHTS"] = "1"
        if max(spec.ranks.dp, spec.ranks.cp) > 1:
            env["KVWATCH_LAB_GATHERS"] = "1"
        if spec.model is Model.TINY_DSA:
            env["KVWATCH_LAB_IS_SPARSE"] = "1"
        if spec.claimed_version:
            env["KVWATCH_LAB_VERSION"] = spec.claimed_version
        if (count := spec.ranks_of(_role(name)).count) > 1:
            cores = sorted(os.sched_getaffinity(0))
            bound = (str(cores[rank % len(cores)]) for rank in range(count))
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(bound)
        return env | dict(spec.engine_env)


def _role(name: str) -> str:
    return name.rstrip("0123456789")


def _fast_dtype() -> str:
    """bfloat16 is emulated, and slow, on a CPU without instructions for it."""
    return "bfloat16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
