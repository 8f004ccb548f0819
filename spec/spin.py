"""Runs Spin on one model: exhaustive searches, and simulations."""

import functools
import operator
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import STDOUT, CalledProcessError, check_output

from kvwatch.core.messages import KvwatchError
from spec.traces import Event, Trace
from tests.services.programs import debian

# A value is a number, or names that the model defines, joined by "|".
Settings = Mapping[str, int | str]

MAX_DEPTH = 1000
MAX_MEGABYTES = 1024
_SOURCES = Path(__file__).parent
_CONSTANT = re.compile(r"^#define ([A-Z_]+) +(\d+)\b", re.MULTILINE)
_EVENT = re.compile(r":: EVENT\((\w+, \w+, \w+),")
# pan exits 0 and counts no error after any of these.
_CUT_SHORT = ("depth too small", "MEMLIM", "out of memory", "Search not completed")


class SpinError(KvwatchError):
    """Spin gave no verdict."""


@dataclass(frozen=True)
class Search:
    states: int
    # A shortest run that breaks a claim. None if there is no such run.
    counterexample: Trace | None


class Model:
    def __init__(self, name: str, scratch: Path) -> None:
        self.name = name
        self._file = f"{name}.pml"
        self._folder = scratch / name
        self._searches: dict[frozenset[tuple[str, int]], Search] = {}
        self._folder.mkdir(parents=True)
        for file in (self._file, "events.pml"):
            shutil.copy(_SOURCES / file, self._folder)
        source = (_SOURCES / self._file).read_text()
        self.constants = {name: int(value) for name, value in _CONSTANT.findall(source)}
        # The events that no search has come to yet.
        self.unreached: set[str] = set(_EVENT.findall(source))

    def search(
        self, settings: Settings, max_depth: int = MAX_DEPTH, max_megabytes: int = MAX_MEGABYTES
    ) -> Search:
        """Visits every state, or stops at the first that breaks a claim. Anything less raises."""
        numbers = self._resolve(settings)
        key = frozenset(numbers.items())
        if key not in self._searches:
            self._searches[key] = self._search(numbers, max_depth, max_megabytes)
        return self._searches[key]

    def simulate(
        self, settings: Settings, seed: int, statements: int, script: Sequence[Event] = ()
    ) -> Trace:
        """One random run. It begins with those events of `script` that the settings allow."""
        numbers = self._resolve(settings)
        defines = [f"-D{name.upper()}={value}" for name, value in numbers.items()]
        if script:
            sends = ";".join(f"script!{event.name},{event.a},{event.b}" for event in script)
            (self._folder / "script.pml").write_text(f"#define SCRIPT {sends}\n")
            defines.append("-E-include./script.pml")
        output = self._spin(*defines, f"-n{seed}", f"-u{statements}", "-T", "-B", self._file)
        if "rror" in output:
            raise SpinError(f"the simulation of {self._file} failed:\n{output[-1000:]}")
        return self._trace(numbers, output)

    def _trace(self, numbers: dict[str, int], output: str) -> Trace:
        trace = Trace.parse(numbers, output)
        if not trace.events:
            raise SpinError(f"a run of {self._file} printed no event:\n{output[-1000:]}")
        return trace

    def _resolve(self, settings: Settings) -> dict[str, int]:
        def number(value: int | str) -> int:
            if isinstance(value, int):
                return int(value)
            return functools.reduce(operator.or_, (self.constants[n] for n in value.split("|")))

        return {name: number(value) for name, value in settings.items()}

    def _search(self, numbers: dict[str, int], max_depth: int, max_megabytes: int) -> Search:
        env = {name.upper(): str(value) for name, value in numbers.items()}
        env["MEGABYTES"] = str(max_megabytes)
        output = self._run(self._verifier, "-n", "-w19", f"-m{max_depth}", env=env)
        self.unreached -= set(re.findall(r"^reached (.*)", output, re.MULTILINE))
        states = re.search(r"(\d+) states, stored", output)
        if states and "assertion violated" in output:
            replay = self._run(self._verifier, "-w10", "-r", "-S", env=env)
            return Search(int(states[1]), self._trace(numbers, replay))
        cause = next((sign for sign in _CUT_SHORT if sign in output), None)
        if cause or not states or "errors: 0\n" not in output:
            raise SpinError(f"the search of {self._file} is not exhaustive: {cause or output}")
        return Search(int(states[1]), None)

    @functools.cached_property
    def _verifier(self) -> str:
        self._spin("-DVERIFIER", "-a", self._file)
        # Breadth first, for short counterexamples. Every state is stored whole, so none is missed.
        options = ("-DBFS", "-DSAFETY", "-DNOREDUCE", '-DMEMLIM=atoi(getenv("MEGABYTES"))')
        self._run("gcc", "-O1", "-w", *options, "-o", "pan", "pan.c")
        return str(self._folder / "pan")

    def _spin(self, *arguments: str) -> str:
        if not shutil.which("gcc"):
            raise SpinError("Spin needs gcc and the C library's headers (Debian: gcc libc6-dev)")
        return self._run(str(debian("spin", "spin").path), *arguments)

    def _run(self, *command: str, env: Mapping[str, str] | None = None) -> str:
        try:
            return check_output(command, cwd=self._folder, env=env, stderr=STDOUT, text=True)
        except CalledProcessError as error:
            program = Path(command[0]).name
            raise SpinError(
                f"{program} exited {error.returncode} on {self._file}:\n{error.output[-1000:]}"
            ) from None
