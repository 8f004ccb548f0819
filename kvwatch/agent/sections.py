"""What every section of the config file has in common."""

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):  # which would pass for 0 or 1
        raise ValueError("it must be a number")
    return value


NUMBER = BeforeValidator(_not_a_boolean)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
