"""The page beside a model that is not in memory."""

from playwright.sync_api import expect


def test_loading_and_a_load_that_fails_are_shown(tab, server):
    status = server.call("/status")[1] | {"context_length": None}
    tab.route("**/status", lambda route: route.fulfill(json=status))
    tab.goto(server.url)
    for change, shown in (
        ({"state": "loading", "loading": {"processed": 0, "total": 0}}, "Loading the model"),
        ({"loading": {"processed": 21, "total": 50}}, "Loading the model 42%"),
        ({"state": "unloaded"}, "Unloaded · a message loads the model"),
        ({"alive": False, "problem": "a file is missing"}, "Could not load the model"),
    ):
        status |= change
        expect(tab.locator("#condition")).to_have_text(shown)
    expect(tab.locator("#problem")).to_have_text("a file is missing")
    expect(tab.locator("#clients")).to_be_empty()
