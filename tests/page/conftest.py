import pytest

from tests.page.driver import IN_FIREFOX, KEY, WATCH_REQUESTS
from tools.rigs.browser import chromium, firefox
from tools.rigs.servers import serving


@pytest.fixture(scope="session")
def browser():
    with firefox() if IN_FIREFOX else chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def server():
    with serving("--temp", 0) as server:
        yield server


@pytest.fixture(scope="session")
def locked_server():
    with serving("--temp", 0, "--api-key", KEY, "--no-think") as server:
        yield server


@pytest.fixture
def tab(browser):
    """An empty tab. Its test fails if a script throws, or the page tries something that its policy forbids."""
    context = browser.new_context(permissions=[] if IN_FIREFOX else ["clipboard-read", "clipboard-write"])
    context.add_init_script(WATCH_REQUESTS)
    tab = context.new_page()
    # Interception stays on. Turned on later, it would miss a request that the page makes at that moment.
    tab.route("**/never-asked-for", lambda route: route.abort())
    faults = []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield tab
    context.close()
    assert faults == []


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    tab.wait_for_selector("#clients details", state="attached")
    return tab
