"""What the API accepts: text that is safe to store and log."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StringConstraints

from kvwatch.agent.config.credentials import Credential
from kvwatch.agent.model import problems
from kvwatch.agent.model.model_names import MAX_MODEL_CHARS
from kvwatch.core.control import Mode
from kvwatch.core.messages import printable

MAX_REASON_CHARS = 1000
MAX_SILENCE_S = 7 * 86_400
MAX_DRILL_WAIT_S = 900


def _exact_name(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a name must be printable")
    return name


def _one_line(text: str) -> str:
    line = printable(" ".join(text.split()), MAX_REASON_CHARS)
    if not line:
        raise ValueError("it must not be blank")
    return line


def _can_be_silenced(name: str) -> str:
    allowed = [known for known in problems.CLASSES if known not in problems.NEVER_SILENCED]
    if name in problems.NEVER_SILENCED:
        raise ValueError(f"{name} can never be silenced")
    if name not in allowed:
        raise ValueError(f"it must be one of {', '.join(allowed)}")
    return name


ModelName = Annotated[
    str, StringConstraints(min_length=1, max_length=MAX_MODEL_CHARS), AfterValidator(_exact_name)
]
Line = Annotated[
    str, StringConstraints(min_length=1, max_length=MAX_REASON_CHARS), AfterValidator(_one_line)
]


class Change(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    by: Line | None = None

    def actor(self, credential: Credential) -> str:
        """`by` is only the caller's word, so the credential's name is always recorded."""
        if self.by in (None, credential.name):
            return credential.name
        return f"{credential.name} ({printable(self.by)})"


class Disable(Change):
    reason: Line
    # Latch the name even though it is a near match of a known model's.
    force: StrictBool = False


class Enable(Change):
    reason: Line
    force: StrictBool = False
    # The model's `disables_seen` in the status that the sender read. Any other is refused.
    seen: Line | None = None


class SetMode(Change):
    mode: Mode


class Silence(Change):
    reason: Line
    seconds: float = Field(ge=1, le=MAX_SILENCE_S, strict=True)
    model: ModelName | None = None
    problem: Annotated[str, AfterValidator(_can_be_silenced)] | None = None
    node: ModelName | None = None


class Drill(Change):
    model: ModelName | None = None
    severity: problems.Severity = "info"
    wait_s: float = Field(default=0, ge=0, le=MAX_DRILL_WAIT_S, strict=True)
