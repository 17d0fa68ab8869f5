"""The status page in a real browser."""

from tests.admin.browser import open_browser
from tests.support import wait_until


def test_the_page_shows_the_node_live_and_client_text_stays_text(used):
    with open_browser() as browser:

        def text_of(selector):
            return browser.execute_script(f"return document.querySelector('{selector}').innerText")

        def found(selector):
            return browser.execute_script(f"return document.querySelectorAll('{selector}').length")

        browser.get(f"http://{used.admin_listen}/")
        wait_until(lambda: text_of("#state") == "ready", "the first poll")
        stats = used.client().stats()
        matched = stats.match_hits / (stats.match_hits + stats.match_misses)
        assert f"{int(matched * 100 + 0.5)}%" in text_of("#headline")
        assert "RAM 5, SSD 3, peers 2" in text_of("#headline")
        assert "buffered" in text_of("#notices")
        assert '<img src=x onerror="document.title=1">' in text_of("#tables")
        assert (found("#tables table"), found("#charts svg"), found("img")) == (3, 4, 0)
        wait_until(lambda: found('#charts path[d*="L"]'), "a line in a chart")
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
