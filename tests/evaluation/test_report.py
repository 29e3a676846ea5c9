import json
import shutil
from pathlib import Path

import pytest

from moot.cli.app import run

RUN = Path(__file__).parent / "fixtures" / "version-1.run.jsonl"
MARKUP = "</pre></title><script>document.title='ran'</script><img src=x>\"'{{ 1 }}"


@pytest.fixture
def page(tmp_path):
    lines = [json.loads(line) for line in RUN.read_text().splitlines()]
    lines[0]["settings"] |= {"model": MARKUP, "strategy": "vote"}
    for record in lines[1:]:
        record["question"] = MARKUP
        for sample in record["result"]["samples"] if record["result"] else ():
            sample["text"] = sample["answer"] = MARKUP
            record["result"]["votes"][MARKUP] = 1
    other = tmp_path / "<b>.jsonl"
    other.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert run(["report", str(RUN), str(other), "--out", str(tmp_path / "report.html")]) == 0
    return tmp_path / "report.html"


def test_the_page_holds_every_part(page):
    text = page.read_text()
    for part in (
        "majority of k",
        "vote, replayed",
        "one sample",
        "Where the tokens went",
        "Stated certainty",
    ):
        assert part in text
    assert "<script" not in text
    assert "http" not in text.replace("http-equiv", "").replace("http://127.0.0.1", "")


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_in_a_browser_text_stays_text_and_the_filter_works(page):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        tab, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        assert (len(requests), tab.locator("script, img").count()) == (1, 0)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 400
        tab.locator("#run2 label", has_text="Wrong").click()
        shown = tab.locator("#run2 .questions > details:visible")
        assert shown.count() == 2
        shown.first.locator("summary").first.click()
        shown.first.locator(".sample summary").first.click()
        assert shown.first.locator("pre").first.inner_text() == MARKUP


def test_wrong_input_exits_2_and_destroys_nothing(tmp_path, capsys):
    kept = Path(shutil.copy(RUN, tmp_path))
    assert run(["report", str(kept), "--out", str(kept)]) == 2
    assert kept.read_bytes() == RUN.read_bytes()
    assert run(["report", str(tmp_path / "missing.jsonl"), "--out", str(tmp_path / "page.html")]) == 2
    assert "no such file" in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()


def test_max_questions_limits_only_the_list(tmp_path):
    assert run(["report", str(RUN), "--out", str(tmp_path / "page.html"), "--max-questions", "1"]) == 0
    text = (tmp_path / "page.html").read_text()
    assert (text.count('<summary class="row">'), "the first 1 of 4 questions" in text) == (1, True)
    assert "33.3%" in text
