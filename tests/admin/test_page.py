"""The status page in a real browser."""

from functools import partial

import httpx

from tests.admin.browser import open_browser
from tests.support import wait_until

# Of 580, where a line that began with the page would start at the right edge.
FIRST_OCCUPANCY = """return document.querySelector('[aria-label^="Tier occ"] path').getBBox().x"""


def test_the_page_shows_the_node_live_and_client_text_stays_text(used):
    with open_browser() as browser:

        def text_of(selector):
            return browser.execute_script(f"return document.querySelector('{selector}').innerText")

        def found(selector):
            return browser.execute_script(f"return document.querySelectorAll('{selector}').length")

        address = f"http://{used.admin_listen}"
        history = partial(httpx.get, f"{address}/history.json", trust_env=False)
        wait_until(lambda: len(history().json()) > 1, "some history")
        # Chromium gives a page up if another test changes a network interface meanwhile.
        wait_until(lambda: browser.get(address) or found("#state"), "the page")
        wait_until(lambda: text_of("#state") == "ready", "the first poll")
        first_use = browser.execute_script(FIRST_OCCUPANCY)
        assert first_use < 500, "the line must start before the page was opened"
        stats = used.client().stats()
        matched = stats.hit_tokens / (stats.hit_tokens + stats.miss_tokens)
        assert f"{int(matched * 100 + 0.5)}%" in text_of("#headline")
        assert "RAM 5, SSD 3, peers 2" in text_of("#headline")
        assert "100%\nof 28 KiB held" in text_of("#headline")
        assert "buffered" in text_of("#notices")
        assert '<img src=x onerror="document.title=1">' in text_of("#tables")
        assert "not cacheable: <img" in text_of("#tables")
        assert "not cacheable" in text_of("#advice") and found("#advice circle") == 8
        assert (found("#tables table"), found("#charts svg"), found("img")) == (5, 6, 0)
        assert browser.get_log("browser") == []
        used.freeze()
        try:
            wait_until(lambda: text_of("#state") == "not answering", "the page to notice")
        finally:
            used.thaw()
        wait_until(lambda: text_of("#state") == "ready", "its return")
        away = used.ssd_dir.rename(used.folder / "away")
        try:
            wait_until(lambda: "The SSD is out of service" in text_of("#notices"), "the notice")
            wait_until(lambda: "3 blocks set aside" in text_of("#headline"), "the SSD's card")
        finally:
            away.rename(used.ssd_dir)
        wait_until(lambda: "out of service" not in text_of("body"), "the SSD's return")
