"""The status page of a real agent, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from kvwatch.core.findings import Kind, PageMap
from kvwatch.core.reports import ACTIVE, Check, Handoff
from tests.services import browser
from tests.services.nodes import Node
from tests.unit.agent.node import rank

MODEL = 'a/<img src=x onerror="window.hacked=1">\'?#%41@v1' + "-long" * 20
REQUEST = "</code><script>window.hacked=1</script>" + "x" * 150
READ_TOKEN = "a token for reading"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with browser.chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


@pytest.fixture
def visit(chromium, stack):
    """Opens an agent's page. Afterwards it must have asked no other server, and had no error."""
    faults = []

    def visit(node, **options):
        context = chromium.new_context(**{"viewport": browser.DESKTOP} | options)
        stack.callback(context.close)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(node.url) or faults.append(r.url))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.goto(node.url)
        return page

    yield visit
    assert faults == []


def engine(node):
    node.folder.create()
    reporter = rank(node.folder, model=MODEL, pool_tokens=768)
    reporter.coverage = {Check.LENGTH.value: ACTIVE, Check.CHECKSUM.value: "layout_<b>differs"}
    reporter.count_handoff(Handoff.VERIFIED, {Check.LENGTH: "verified"})
    reporter.flush()
    return reporter


def change(page, button, token):
    page.get_by_role("button", name=f"{button}…").click()
    page.get_by_label("Reason").fill("<i>because</i>")
    page.get_by_label("Token").fill(token)


def test_it_follows_a_leak_by_itself_shows_markup_as_text_and_works_the_switch(
    tmp_path, stack, visit
):
    node = stack.enter_context(Node(tmp_path, "node"))
    token = node.bearer()["Authorization"].split()[1]
    page = visit(node)
    expect(page.locator("h1")).to_have_text("No engine is watched")
    page.evaluate("window.sameDocument = true")

    engine(node)
    node.find(MODEL, request_id=REQUEST, previous_owner=REQUEST, pages=PageMap(10, ((3, 10),)))
    expect(page.locator("h1")).to_have_text(f"{MODEL} is disabled, but 1 rank still serves")
    expect(page.locator("#models .faults")).to_contain_text("check is off: layout_<b>differs")
    expect(page.locator("#offenders dd code").first).to_have_text(REQUEST)
    assert [page.locator(f".pages.unwritten .{c}").count() for c in ("none", "all")] == [3, 7]
    expect(page.locator("#engines")).to_contain_text("1,280 tokens short of the context")
    expect(page.locator("#engines")).to_contain_text("not active: layout_<b>differs")
    expect(page.locator("#timeline")).to_contain_text("disabled by policy")
    expect(page.locator("#preflight .pill").first).to_have_text(re.compile("^(fail|warn)$"))
    page.set_viewport_size(browser.PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == browser.PHONE["width"]

    change(page, "Enable", "not the right token")
    send, answer = page.locator("#send"), page.locator("#answer")
    send.click()
    expect(answer).to_have_text("Refused: a valid bearer token is needed")
    page.get_by_label("Token").fill(token)
    send.click()
    expect(answer).to_contain_text("Refused: no engine of it answers")
    assert node.refuses(MODEL)
    page.get_by_label("Skip the checks").check()
    send.click()
    expect(page.locator("#timeline")).to_contain_text("(forced) <i>because</i>")
    assert not node.refuses(MODEL)
    expect(page.locator("#offenders")).to_be_hidden()

    page.keyboard.press("Escape")
    change(page, "Disable", token)
    send.click()
    expect(page.locator("h1")).to_contain_text(f"{MODEL} is disabled")
    assert node.model(MODEL)["latch"]["by"] == "admin (the status page)"
    expect(page.get_by_label("Token")).to_have_value("")
    assert page.evaluate("[window.hacked, window.sameDocument]") == [None, True]
    assert page.locator("main :is(img, script)").count() == 0

    node.process.kill()
    expect(page.locator("#stale")).to_contain_text("This page is old")


def test_behind_a_password_it_keeps_updating_and_the_password_cannot_disable(
    tmp_path, stack, visit
):
    (tmp_path / "token").write_text(READ_TOKEN)
    viewer = {"name": "viewer", "role": "read", "token": {"file": "token"}}
    node = stack.enter_context(Node(tmp_path, "node", credentials=[viewer], mode="observe"))
    page = visit(
        node,
        # Behind a proxy, an agent on loopback wants a credential too.
        extra_http_headers={"X-Forwarded-For": "127.0.0.1"},
        http_credentials={"username": "viewer", "password": READ_TOKEN},
    )

    node.find(MODEL, Kind.FOREIGN_PAGE, request_id="r", pages=PageMap(1000, ((5, 6),)))
    expect(page.locator("h1")).to_have_text(f"{MODEL} had a leak and is not disabled")
    expect(page.locator("#offenders")).to_contain_text("served to its client")
    assert page.locator(".pages.foreign .some").count() == 1
    change(page, "Disable", READ_TOKEN)
    page.locator("#send").click()

    expect(page.locator("#answer")).to_have_text("Refused: the credential viewer may only read")
    assert not node.refuses(MODEL)
