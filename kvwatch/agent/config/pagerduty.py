"""The `pagerduty` section of the config file."""

from typing import Annotated

from pydantic import AfterValidator

from kvwatch.agent.config.sections import Section
from kvwatch.agent.config.values import CaFile, Seconds, Secret, Server, Url


def _routing_key(key: Secret) -> Secret:
    if len(key.value) != 32:
        raise ValueError("an Events v2 integration key has 32 characters")
    return key


def _events_server(url: str) -> str:
    if not url.startswith("https://"):
        raise ValueError("it must begin with https://")
    return url.removesuffix("/v2/enqueue")


class PagerDutyConfig(Section):
    routing_key: Annotated[Secret, AfterValidator(_routing_key)] | None = None
    url: Annotated[Server, AfterValidator(_events_server)] = "https://events.pagerduty.com"
    ca_file: CaFile | None = None
    timeout_s: Seconds = 10
    webhook_secret: Secret | None = None
    # `{class}` stands for the class of problem. By default the agent serves the runbooks.
    runbook_url: Url | None = None
