"""The `fleet` section of the config file."""

from pydantic import Field, model_validator

from kvwatch.agent.config.sections import Section
from kvwatch.agent.config.values import CaFile, File, Label, Seconds, Secret, Server, tls_context


class FleetConfig(Section):
    endpoints: list[Server] = Field(min_length=1)
    prefix: Label = "/kvwatch"
    ca_file: CaFile | None = None
    cert_file: File | None = None
    key_file: File | None = None
    user: Label | None = None
    password: Secret | None = None
    refuse_until_known: bool = False
    timeout_s: Seconds = 2
    lease_s: int = Field(default=10, ge=2, le=3600)
    page_after_s: Seconds = 60

    @model_validator(mode="after")
    def _is_whole(self) -> "FleetConfig":
        if bool(self.user) != bool(self.password):
            raise ValueError("user and password go together")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.ca_file or self.cert_file:
            if not all(endpoint.startswith("https://") for endpoint in self.endpoints):
                raise ValueError("with certificates, every endpoint must begin with https://")
            tls_context(self.ca_file, self.cert_file, self.key_file)
        return self
