"""Reads a request's tenant from the header or the field that the operator has named."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A finding must hold no credential and no prompt.
_FORBIDDEN = {
    "header": {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key"},
    "field": {"text", "prompt", "input", "query", "suffix", "system", "instructions"},
}


@dataclass(frozen=True)
class TenantSource:
    is_header: bool
    # A field's may have dots, for the objects that it lies in.
    name: str

    @classmethod
    def parse(cls, setting: str) -> "TenantSource":
        if not (match := re.fullmatch(r"(header|field)\s*:\s*([\w.-]+)", setting, re.I | re.A)):
            raise ValueError("is not header:NAME or field:NAME")
        kind, name = match[1].lower(), match[2]
        if name.lower() in _FORBIDDEN[kind]:
            raise ValueError("would put credentials or prompts into findings")
        return cls(kind == "header", name.lower() if kind == "header" else name)

    def read(self, headers: Mapping[str, str], body: Callable[[], object]) -> str | None:
        """Takes the headers by their names in lower case, and what gives the parsed body."""
        found: object = headers.get(self.name) if self.is_header else body()
        for key in () if self.is_header else self.name.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        return str(found) if type(found) in (str, int) else None
