"""What each agent tells the others of its canary: what it probes, and how that has gone."""

from pydantic import Field

from kvwatch.agent.model.wire import Record


class Target(Record):
    """An engine, or an endpoint that chooses the engines itself."""

    # Another agent may know it by any one of these.
    names: tuple[str, ...]
    is_endpoint: bool = False
    # Size -> when a round last reached a verdict. Others only look whether it has changed, as
    # their clocks may differ.
    concluded: dict[str, float] = Field(default_factory=dict)
    # Size -> what has kept the later rounds from a verdict.
    setbacks: dict[str, str] = Field(default_factory=dict)


class Duty(Record):
    """One agent's part of one model's canary."""

    holds_claim: bool = False
    # By size.
    deadline_s: dict[str, float] = Field(default_factory=dict)
    targets: tuple[Target, ...] = ()


class Duties(Record):
    enabled: bool = True
    models: dict[str, Duty] = Field(default_factory=dict)
    # Tells whether two agents have one key, and does not give it away.
    key_id: str | None = None
