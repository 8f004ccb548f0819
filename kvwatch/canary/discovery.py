"""Learns a deployment's engines and their limits from the engines' own API. Needs no hooks."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from kvwatch.canary.client import Client, UnavailableError, base_url
from kvwatch.core.errors import KvwatchError


@dataclass(frozen=True, kw_only=True)
class Engine:
    url: str
    role: str
    model: str
    version: str
    pool_tokens: int
    page_size: int
    context_length: int | None
    input_limit: int


@dataclass(frozen=True)
class Survey:
    engines: list[Engine]
    # Address -> why it could not be read.
    unreadable: dict[str, str]


def survey(client: Client, router: str | None, engine_urls: Iterable[str]) -> Survey:
    """Read the named engines, and those that the router lists."""
    urls = dict.fromkeys([*engine_urls, *(_workers(client, router) if router else ())])
    if router and not urls:
        urls = {router: None}  # it may be an engine itself
    engines, unreadable = [], {}
    for url in urls:
        try:
            engines.append(_describe(client, url))
        except KvwatchError as error:
            unreadable[url] = str(error)
    return Survey(engines, unreadable)


def _workers(client: Client, router: str) -> list[str]:
    with contextlib.suppress(KvwatchError, LookupError, TypeError, AttributeError):
        workers = client.get(f"{router}/workers")["workers"]
        # A data-parallel worker is listed once a rank, as URL@rank.
        return [base_url(worker["url"].rsplit("@", 1)[0]) for worker in workers]
    return []


def _describe(client: Client, url: str) -> Engine:
    # This body can hold API keys. Only the fields below may leave this function.
    info = client.get(f"{url}/server_info")
    try:
        role = str(info["disaggregation_mode"])
        return Engine(
            url=url,
            role="unified" if role == "null" else role,
            model=str(info["served_model_name"]),
            version=str(info["version"]),
            pool_tokens=int(info["max_total_num_tokens"]),
            page_size=int(info["page_size"]),
            context_length=int(info.get("context_length") or 0) or _context_length(client, url),
            input_limit=int(info["max_req_input_len"]),
        )
    except (LookupError, TypeError, ValueError):
        raise UnavailableError("it does not describe itself as an SGLang engine does") from None


def _context_length(client: Client, url: str) -> int | None:
    """`/server_info` has the context length only when it was given as a flag."""
    with contextlib.suppress(KvwatchError, LookupError, TypeError, ValueError):
        return int(client.get(f"{url}/v1/models")["data"][0]["max_model_len"])
    return None
