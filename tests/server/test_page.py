import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so the browser reaches nothing but the test's own server.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 340, "height": 700})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


def ask(page, question="What is it?"):
    expect(page.get_by_label("Question")).to_be_focused()
    page.keyboard.type(question)
    page.keyboard.press("Enter")


def test_a_vote_by_keyboard_in_a_narrow_window(page, reciting):
    long = f"{MARKUP} 🙂 {'w' * 200} \\boxed{{12}}"
    texts = itertools.chain(["\\boxed{7}"], itertools.repeat(long))
    server = reciting(lambda request: next(texts))
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    ask(page)
    expect(page.get_by_role("status")).to_contain_text("Stopped because the vote was decided")
    expect(page.locator("#answer")).to_have_text("12")
    assert page.locator("#tally .answer, #tally .weight").all_inner_texts() == ["12", "4", "7", "1"]
    assert sorted(page.locator(".text").all_text_contents()) == sorted(["\\boxed{7}", *[long] * 4])
    expect(page.locator("#spent")).to_contain_text(f"{server.engine.generated:,} of 30,384")
    assert page.locator("main img, main b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert all(url.startswith(server.url) for url in requested)


def test_samples_stream_and_escape_stops_them(page, reciting):
    server = reciting("word " * 500)
    server.engine.step_seconds = 0.02
    page.goto(server.url)
    ask(page)
    expect(page.locator(".text").nth(2)).to_contain_text("word word")
    assert page.locator("#budget-left").evaluate("bar => bar.value") < 1
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("You stopped the vote.")
    eventually(lambda: not server.engine.running)


def test_the_page_asks_for_the_key(page, reciting):
    page.goto(reciting("\\boxed{3}", api_key="secret").url)
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#answer")).to_have_text("3")
