"""Using the page as a person does."""

import json
import os

from playwright.sync_api import expect

QUESTION, ANSWER = "Which one is bigger, 3.9 vs 3.12?", "3.9 is bigger than 3.12."
IN_FIREFOX = "FIREFOX" in os.environ
KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
# Notes the body of each chat request, and adds `window.extra` to the next. Firefox's driver cannot read a body.
WATCH_REQUESTS = """{
  const send = window.fetch;
  window.fetch = (path, options) => {
    if (path !== "v1/chat/completions") return send(path, options);
    window.posted = { ...JSON.parse(options.body), ...window.extra };
    window.extra = null;
    return send(path, { ...options, body: JSON.stringify(window.posted) });
  };
}"""

expect.set_options(timeout=60_000)


def send(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def ask(page, text):
    """Sends `text`, waits for the reply to end, and returns the body that the page posted."""
    with page.expect_request(CHAT):
        send(page, text)
    expect(page.locator("#send")).to_be_visible()
    return page.evaluate("window.posted")


def script_reply(page, text, ending="data: [DONE]\n\n", field="content"):
    """The next request is answered with `text`, without reaching the server."""
    chunk = json.dumps({"choices": [{"delta": {field: text}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {chunk}\n\n{ending}"), times=1)


def add_fields(page, **fields):
    """Adds fields to the page's next request."""
    page.evaluate("extra => { window.extra = extra }", fields)


def make_endless(page):
    """The server's next reply never ends: the token that ends a turn is banned."""
    add_fields(page, max_tokens=200_000, thinking=False, logit_bias={"53": -100})


def expect_answers(page, *answers):
    expect(page.locator(".answer")).to_have_text(list(answers))


def open_chat(page, title, place=0):
    page.click("#show-history")
    page.locator("#chats .open", has=page.get_by_text(title, exact=True)).nth(place).click()


def double_click(button):
    if not IN_FIREFOX:
        return button.dblclick(delay=100)
    # Firefox's driver counts every click as a first click, so the second is made here.
    box = button.bounding_box()
    button.click()
    second_click = """({ x, y, width, height }) => document.elementFromPoint(x + width / 2, y + height / 2)
      .dispatchEvent(new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true }))"""
    button.page.evaluate(second_click, box)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
