"""The `canary` section of the config file."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from kvwatch.agent.sections import NUMBER, Section
from kvwatch.canary.rounds import DEFAULT_PLANT_TOKENS


class CanaryConfig(Section):
    enabled: bool = True
    interval_s: Annotated[float, NUMBER] = Field(default=900, ge=1)
    tokens_per_hour: Annotated[int, NUMBER] = Field(default=500_000, gt=0)
    plant_tokens: Annotated[int, NUMBER] = Field(default=DEFAULT_PLANT_TOKENS, ge=100)
    key_file: Path | None = None
