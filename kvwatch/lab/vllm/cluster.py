"""One vLLM server, or a NIXL prefill/decode pair and a proxy, on loopback."""

import json
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvwatch.core.messages import InputError
from kvwatch.lab import environment, models
from kvwatch.lab.cluster import MODEL
from kvwatch.lab.faults import Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import HOST, Progress, free_port, run, wait_until
from kvwatch.lab.servers import START_TIMEOUT_S, Servers

MODELS = (Model.SMOL, Model.SHALLOW, Model.TINY_QWEN, Model.TINY_WINDOW)
FAULTS = (
    *(Fault.SKIP_PAGES, Fault.LOSE_PAGES, Fault.WRONG_BYTES, Fault.WRONG_SOURCE),
    *(Fault.FREE_LIVE_PAGES, Fault.DOUBLE_FREE, Fault.DROP_SALT, Fault.KEY_COLLISION),
    *(Fault.WRONG_TABLE_ENTRY, Fault.WRONG_SLOT, Fault.WRONG_POSITION),
    *(Fault.STALE_TOKEN, Fault.STALE_PROMPT, Fault.LATE_WRITE),
)
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_FIXED_FLAGS = (
    "--dtype=float32",
    "--enforce-eager",
    "--enable-prompt-tokens-details",
    '--compilation-config={"custom_ops":["none"]}',
    '--kernel-config={"enable_jit_warmup":false}',
    # It spares a profiling run. The number of blocks is given too, and takes its place.
    "--kv-cache-memory-bytes=1000000000",
)


@dataclass(frozen=True)
class VllmSpec:
    vllm: str = "0.36.0"
    # What it says it is, as a nightly or a fork would.
    claimed_version: str | None = None
    context_length: int = 2048
    prefill_pool: int = 2560
    decode_pool: int = 2560
    page_size: int = 32
    tp_size: int = 1
    # Where it differs from prefill's.
    decode_tp_size: int | None = None
    # One ordinary server, with the decode pool's size, in place of all three processes.
    single_node: bool = False
    model: Model = Model.SMOL
    hooks: bool = True
    # These start without hooks all the same, as during a rollout.
    bare_roles: tuple[str, ...] = ()
    mode: str | None = None
    checksum: str | None = None
    folder_per_role: bool = False
    # Plain torch builds each step's inputs, and not vLLM's kernels. Not for drafts or windows.
    saves_cpu: bool = False
    engine_args: tuple[str, ...] = ()
    # More fields of the pair's --kv-transfer-config.
    transfer: Mapping[str, object] = field(default_factory=dict)
    engine_env: Mapping[str, str] = field(default_factory=dict)

    def check(self, fault: Fault | None = None) -> None:
        if self.model not in MODELS:
            raise InputError(f"on vLLM the lab's models are {', '.join(m.value for m in MODELS)}")
        if fault not in (None, *FAULTS):
            raise InputError(f"on vLLM the lab's faults are {', '.join(f.value for f in FAULTS)}")
        if self.page_size % 32:
            raise InputError("on a CPU, vLLM needs a page size that is a multiple of 32")
        if min(self.prefill_pool, self.decode_pool) < self.context_length:
            raise InputError("vLLM does not start with a pool that is shorter than its context")


class VllmLab(Servers):
    def __init__(self, spec: VllmSpec, progress: Progress, folder: Path | None = None) -> None:
        spec.check()
        self.spec = spec
        self._progress = progress
        self._environment = environment.build(spec.vllm, progress, environment.VLLM)
        super().__init__(folder, single_node=spec.single_node, per_role=spec.folder_per_role)
        self._overlays: dict[bool, Path] = {}

    def open(self) -> None:
        self.start(*self.roles)
        if not self.spec.single_node:
            served = (HOST, str(self.ports["router"]), *map(self.url, self.roles))
            self._launch("router", [self.python(), "-m", "kvwatch_lab_vllm.proxy", *served])
            self._wait_for("router")

    def start(self, *roles: str) -> None:
        """Start or restart these engines, and wait until all are ready."""
        self._progress(f"Starting vLLM {self.spec.vllm} ({', '.join(roles)})")
        began = time.monotonic()
        for role in roles:
            if role in self.processes:
                self.processes.pop(role).kill()
            python = self.python(False if role in self.spec.bare_roles else None)
            self._launch(role, [python, "-m", "vllm.entrypoints.cli.main", *self._arguments(role)])
        for role in roles:
            self._wait_for(role)
            self._progress(f"{role} is up at {self.url(role)} ({time.monotonic() - began:.0f} s)")

    def python(self, hooks: bool | None = None) -> Path:
        """The engines' interpreter."""
        hooks = self.spec.hooks if hooks is None else hooks
        if hooks not in self._overlays:
            folder = self.folder / ("venv-hooks" if hooks else "venv-bare")
            shutil.rmtree(folder, ignore_errors=True)
            self._overlays[hooks] = environment.overlay(
                folder, self._environment.python, (), hooks=hooks, engine=environment.VLLM
            )
        return self._overlays[hooks]

    def embed(self, program: Path, *arguments: str) -> str:
        """Runs a program that builds an engine of its own from the model's folder, given first."""
        model = models.options(self.spec.model, self._environment.model, self.folder)["model-path"]
        env = self.variables(self.roles[0]) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        return run(self.python(), "-P", program, str(model), *arguments, env=env)

    def variables(self, name: str) -> dict[str, str]:
        spec = self.spec
        env = super().variables(name) | {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # The kernels of the GPU's model runner run in Triton's interpreter.
            "TRITON_INTERPRET": "1",
            "TORCHDYNAMO_DISABLE": "1",
            # Without this vLLM finds its own address by way of a public one.
            "VLLM_HOST_IP": HOST,
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            # What it learns of a model's class there spares each later start a whole process.
            "VLLM_CACHE_ROOT": str(self._environment.python.parents[1] / "cache"),
        }
        chosen = {
            "KVWATCH_MODE": spec.mode,
            "KVWATCH_LAB_SAVES_CPU": "1" * spec.saves_cpu,
            "KVWATCH_CHECKSUM": spec.checksum,
            "KVWATCH_LAB_VERSION": spec.claimed_version,
        }
        return env | {key: value for key, value in chosen.items() if value} | dict(spec.engine_env)

    def _wait_for(self, name: str) -> None:
        def ready() -> bool:
            self.check()
            return self._answers(name, "/health")

        wait_until(ready, f"{name} to start; see {self.processes[name].log}", START_TIMEOUT_S)

    def _arguments(self, role: str) -> list[str]:
        spec, model = (
            self.spec,
            models.options(self.spec.model, self._environment.model, self.folder),
        )
        pool = spec.prefill_pool if role == "prefill" else spec.decode_pool
        options = {
            "served-model-name": MODEL,
            "host": HOST,
            "port": self.ports[role],
            "max-model-len": spec.context_length,
            "block-size": spec.page_size,
            # One is a placeholder.
            "num-gpu-blocks-override": -(-pool // spec.page_size) + 1,
            "max-num-seqs": 16,
            "max-num-batched-tokens": 512,
            "tensor-parallel-size": (role == "decode" and spec.decode_tp_size) or spec.tp_size,
            "tokenizer": model.get("tokenizer-path"),
            "load-format": model.get("load-format"),
            "hf-overrides": model.get("json-model-override-args"),
        }
        if role in _KV_ROLES:
            transfer = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
            given = {**transfer, "kv_role": _KV_ROLES[role], **spec.transfer}
            options["kv-transfer-config"] = json.dumps(given)
        flags = [f"--{option}={value}" for option, value in options.items() if value]
        return ["serve", str(model["model-path"]), *flags, *_FIXED_FLAGS, *spec.engine_args]
