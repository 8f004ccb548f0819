"""What an agent may be busy with when a leak comes. Callers and ranks have processes of their own.

Each load is a context manager that starts the agent, and gives a test of whether to go on after so
many tries. One that has an end is measured up to it, as its last part may be the worst.
"""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import resource
import signal
import sqlite3
import time
from urllib.parse import urlsplit

import httpx

from kvwatch.agent.inventory.ranks import MAX_DEAD_RANKS
from kvwatch.agent.model.policy import Decision, Response
from kvwatch.agent.storage.database import Database
from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.core.reports import ACTIVE, Check
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engines import hook_files
from tests.services.crowds import HALF_A_HANDSHAKE, OPENINGS, Crowd
from tests.services.test_endless_answers import ANSWERS, Endless
from tests.unit.samples import MODEL, facts, finding

RANKS_OF_AN_ENGINE = 8
DESCRIPTORS = 1024
TRIES = 12


@contextlib.contextmanager
def beside(work, *arguments):
    """`work` sets the event that it is given first once it is under way."""
    ready = multiprocessing.Event()
    process = multiprocessing.Process(target=work, args=(ready, *arguments), daemon=True)
    process.start()
    try:
        while not ready.wait(0.1):
            if not process.is_alive():
                raise RuntimeError(f"{work.__name__} failed")
        yield process
    finally:
        process.kill()
        process.join()


def _reporter(folder, engine, rank, model=MODEL):
    reporter = Reporter(folder, Mode.ENFORCE)
    reporter.facts = facts(engine=engine, rank=rank, leader=rank == 0, model=model)
    reporter.coverage = {check.value: ACTIVE for check in Check}
    return reporter


def live_ranks(ready, folder, engines):
    reporters = [
        _reporter(folder, f"node-1:{30000 + engine}", rank, f"serving-{engine}")
        for engine in range(engines)
        for rank in range(RANKS_OF_AN_ENGINE)
    ]
    while True:
        for reporter in reporters:
            reporter.flush()
        ready.set()
        time.sleep(1)


def leave_findings(folder, findings):
    """As hooks of any release do, but with one sync for all."""
    folder.mkdir(exist_ok=True)
    for found in findings:
        name = f"{int(found.time * 1e6):020d}-{found.id}.json"
        (folder / name).write_bytes(records.encode(found))
    os.sync()


def _while_running(process, is_unfinished=lambda: False):
    def goes_on(tries):
        if not process.is_alive():
            raise RuntimeError("the load failed")
        return tries < TRIES or is_unfinished()

    return goes_on


def _has_spooled(node):
    with os.scandir(node.folder.spool) as entries:
        return next(entries, None) is not None


@contextlib.contextmanager
def nothing(node, _size):
    node.start()
    yield lambda tries: tries < TRIES


@contextlib.contextmanager
def stalled_callers(node, count):
    node.start()
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with beside(_stall, node.url, count) as crowd:
        yield _while_running(crowd)


def _stall(ready, url, count):
    """Half say nothing, and the others drip. More keep coming."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    opening = HALF_A_HANDSHAKE if url.startswith("https") else OPENINGS["half a header"]
    idle, dripping = Crowd(url), Crowd(url)
    idle.join(count // 2)
    dripping.join(count // 2, opening)
    ready.set()
    while True:
        idle.join(10)
        dripping.join(10, opening)
        dripping.drip()
        time.sleep(0.1)


def backlog(kind):
    @contextlib.contextmanager
    def load(node, count):
        findings = (finding(kind, request_id=f"request-{n}") for n in range(count))
        leave_findings(node.folder.spool, findings)
        node.start()
        yield lambda _tries: _has_spooled(node)

    return load


@contextlib.contextmanager
def crashed_pods(node, count):
    """They crashed just now, so that no date tells their reports from those of live ranks."""
    sample = _reporter(node.folder, "", 0).snapshot()
    node.start()
    kept = len(list(node.folder.engines.glob("*.json"))) + MAX_DEAD_RANKS
    for pod in range(count):
        for rank in range(RANKS_OF_AN_ENGINE):
            place = dataclasses.replace(sample.facts, engine=f"pod-{pod}:1", rank=rank)
            draft = node.folder.root / "draft"
            draft.write_bytes(records.encode(dataclasses.replace(sample, facts=place)))
            draft.rename(node.folder.report(place.engine, rank))
    with beside(_scrape, node.url, 1) as scraper:
        yield _while_running(scraper, lambda: len(hook_files.names_in(node.folder.engines)) > kept)


@contextlib.contextmanager
def scrapes(node, count):
    node.start()
    with beside(_scrape, node.url, count) as scrapers:
        yield _while_running(scrapers)


def _scrape(ready, url, count):
    """Each asks again as soon as it has its answer. One in ten reads the status."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    address = urlsplit(url)

    async def again_and_again(path):
        request = f"GET {path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n\r\n"
        while True:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
                with contextlib.closing(writer):
                    writer.write(request.encode())
                    status = (await reader.read())[9:12]
                    if status == b"200":
                        ready.set()
                    elif status not in (b"", b"429"):
                        raise RuntimeError(f"{path} answered {status}")

    async def all_at_once():
        paths = ("/v1/status" if number % 10 == 9 else "/metrics" for number in range(count))
        await asyncio.gather(*map(again_and_again, paths))

    asyncio.run(all_at_once())


@contextlib.contextmanager
def leaking_models(node, count):
    """Their findings come all at once, and the agent is scraped without a pause."""
    drafts = node.folder.root / "drafts"
    leave_findings(drafts, (finding(model=f"leaking-{number}") for number in range(count)))
    node.start()
    with beside(_scrape, node.url, 1) as scraper:
        for draft in list(drafts.iterdir()):
            draft.rename(node.folder.spool / draft.name)
        yield _while_running(scraper, lambda: _has_spooled(node))


def store_a_long_leak(node, count):
    """One finding is stored as the agent does it, and the rest are copies of it."""
    node.folder.private.mkdir(mode=0o700)
    path, first = node.folder.private / "kvwatch.db", finding(time=1000, request_id="first")
    with contextlib.closing(Database(path)) as store:
        store.add(
            first, Decision(Mode.OBSERVE, Response.PAGE, Response.DISABLE), time.time() + 3600
        )
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?)"
            " INSERT INTO findings (id, kind, model, time, incident, evidence, record)"
            " SELECT n, kind, model, time + n, incident, evidence,"
            " json_set(record, '$.id', '' || n, '$.time', time + n,"
            " '$.request_id', 'reader-' || n, '$.previous_owner', 'owner-' || n)"
            " FROM copies, (SELECT * FROM findings LIMIT 1)",
            (count - 1,),
        )


def read_report(url):
    answer = httpx.get(f"{url}/v1/report", params={"model": MODEL}, trust_env=False, timeout=600)
    return answer.raise_for_status()


@contextlib.contextmanager
def long_report(node, count):
    store_a_long_leak(node, count)
    node.start()
    has_one = multiprocessing.Event()
    with beside(_report, node.url, has_one) as reader:
        yield _while_running(reader, lambda: not has_one.is_set())


def _report(ready, url, has_one):
    ready.set()
    while True:
        read_report(url)
        has_one.set()


@contextlib.contextmanager
def endless_engines(node, count):
    urls = multiprocessing.SimpleQueue()
    with beside(_answer_without_end, count, urls) as servers:
        node.configure(engines=urls.get())
        node.start()
        yield _while_running(servers)


def _answer_without_end(ready, count, urls):
    """Half drip, and the others send as fast as they can."""
    kinds = ("a body that drips", "a body without end")
    with contextlib.ExitStack() as stack:
        servers = (Endless(*ANSWERS[kinds[number % 2]][:3]) for number in range(count))
        urls.put([stack.enter_context(server).url for server in servers])
        ready.set()
        signal.pause()
