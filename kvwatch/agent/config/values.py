"""The kinds of value that settings take: sections, addresses, files, durations and secrets."""

import os
import ssl
import unicodedata
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticUseDefault

from kvwatch.core.messages import InputError
from kvwatch.engines.http import base_url, parse_url
from kvwatch.text_files import read_secret

_MAX_SECRET_BYTES = 4096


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


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:19710")
    return host.strip("[]"), int(port)


def _address(text: str) -> str:
    split_address(text)
    return text.strip()


def _server(text: str) -> str:
    try:
        return base_url(text)
    except InputError as error:
        raise ValueError(str(error)) from error


def _url(text: str) -> str:
    """Its path may be a secret, so no error quotes it."""
    try:
        url = parse_url(text)
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    if url.userinfo:
        raise ValueError("it must be an http or https URL, with no user or password")
    return text.strip()


def _label(text: str) -> str:
    # The two joiners are part of emoji, and of ordinary words in some scripts.
    if not (text.strip() and text.translate({0x200C: None, 0x200D: None}).isprintable()):
        raise ValueError("it must be one line of printable text")
    # Or two spellings of one deployment's name would make two fleets.
    return unicodedata.normalize("NFC", text.strip())


def _readable(path: Path, info: ValidationInfo) -> Path:
    """A relative path starts at the config file's folder."""
    path = Path((info.context or {}).get("folder", ""), os.path.expanduser(path)).absolute()  # noqa: PTH111
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return path


def _authorities(path: Path) -> Path:
    tls_context(path)
    return path


def tls_context(
    ca_file: Path | None, cert_file: Path | None = None, key_file: Path | None = None
) -> ssl.SSLContext:
    """For a client. Without `ca_file` it trusts the system's authorities."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise ValueError(f"{ca_file} holds no PEM certificate") from None
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password=lambda: "")
        except OSError:
            raise ValueError(
                f"{cert_file} and {key_file or 'its key'} are not a PEM certificate"
                " and its unencrypted key"
            ) from None
    return context


Address = Annotated[str, AfterValidator(_address)]
Server = Annotated[str, AfterValidator(_server)]
Url = Annotated[str, AfterValidator(_url)]
Label = Annotated[str, Field(max_length=200), AfterValidator(_label)]
Name = Annotated[str, Field(max_length=64), AfterValidator(_label)]
File = Annotated[Path, AfterValidator(_readable)]
CaFile = Annotated[File, AfterValidator(_authorities)]
Seconds = Annotated[float, NUMBER, Field(gt=0, le=86_400)]


class Secret(Section):
    """Read once, when the settings are. It never shows in a dump or an error."""

    file: File | None = None
    env: str | None = None
    _value: str = PrivateAttr("")

    @property
    def value(self) -> str:
        return self._value

    @model_validator(mode="before")
    @classmethod
    def _is_a_reference(cls, given: Any) -> Any:
        if not isinstance(given, dict) or len(given) != 1:
            raise ValueError("a secret is given as {file: PATH} or {env: VARIABLE}")
        return given

    @model_validator(mode="after")
    def _read(self) -> "Secret":
        source, value = f"the variable {self.env}", os.environ.get(self.env or "", "")
        if self.file:
            try:
                source, value = str(self.file), read_secret(self.file)
            except InputError as error:
                raise ValueError(str(error)) from None
        value = value.strip()
        if not value:
            raise ValueError(f"{source} is empty or not set")
        if len(value) > _MAX_SECRET_BYTES or not (value.isascii() and value.isprintable()):
            raise ValueError(f"{source} must be one line of up to 4,096 ASCII characters")
        self._value = value
        return self


def revealed(secret: Secret | None) -> str | None:
    return secret.value if secret else None
