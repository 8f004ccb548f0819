"""What every section of the config file has in common."""

from typing import Any, ClassVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):  # which would pass for 0 or 1
        raise ValueError("it must be a number")
    return value


NUMBER = BeforeValidator(_not_a_boolean)
# For a choice among fixed words.
ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Sections whose absence switches a protection off.
    never_blank: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def may_be_blank(cls, place: tuple[str, ...]) -> bool:
        """A number, and a list or section with its entries commented out, keep their defaults.

        Any other blank may be a template's missing variable, and its default could put the agent
        in another deployment, mode or fleet, or leave it without its router, pages or TLS.
        """
        if (field := cls.model_fields.get(place[0])) is None:
            return True
        if place[1:]:
            kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            inner = (kind for kind in kinds if type(kind) is type(Section))
            return all(section.may_be_blank(place[1:]) for section in inner)
        is_plain = isinstance(field.default, (int, float, list, dict, Section))
        return is_plain and not isinstance(field.default, bool) and place[0] not in cls.never_blank

    @field_validator("*", mode="before")
    @classmethod
    def _unless_blank(cls, value: Any, info: ValidationInfo) -> Any:
        if not (value is None or (isinstance(value, str) and not value.strip())):
            return value
        name = info.field_name or ""
        if cls.may_be_blank((name,)) or (value is None and cls.model_fields[name].default is None):
            raise PydanticUseDefault
        raise ValueError("it is blank; give it a value, or remove it")
