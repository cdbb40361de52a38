"""A headless browser, for the tests and the timing of the server's page."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Playwright's own profile turns off Firefox's updates, telemetry and safe browsing.
FIREFOX_PREFERENCES: dict[str, str | float | bool] = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "services.settings.server": "data:,#remote-settings-dummy/v1",  # Firefox's own value for no server
    "nimbus.rollouts.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.push.connection.enabled": False,
    "dom.events.testing.asyncClipboard": True,  # or reading the clipboard waits for a click on Paste
}


def _program(variable: str, default: str) -> str:
    name = os.environ.get(variable, default)
    program = shutil.which(name)
    if not program:
        raise FileNotFoundError(f"put {name} on PATH, or set {variable} to the browser's path")
    return program


@contextmanager
def chromium() -> Iterator[Browser]:
    program = _program("CHROMIUM", "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@contextmanager
def firefox() -> Iterator[Browser]:
    """An ordinary Firefox, driven over WebDriver BiDi."""
    program = _program("FIREFOX", "firefox")
    with (
        sync_playwright() as playwright,
        playwright.firefox.launch(
            channel="moz-firefox",
            executable_path=program,
            env={**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
            firefox_user_prefs=FIREFOX_PREFERENCES,
        ) as browser,
    ):
        yield browser
