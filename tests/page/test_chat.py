"""The conversation, against a real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.driver import ANSWER, CHAT, IN_FIREFOX, KEY, QUESTION, ask, clipboard, make_endless, script_reply, send
from tools.rigs.servers import serving, wait_for


def test_a_reply_has_its_reasoning_folded_and_nothing_comes_from_elsewhere(tab, server):
    addresses = []
    tab.on("request", lambda request: addresses.append(request.url))
    tab.goto(server.url)
    ask(tab, QUESTION)
    expect(tab.locator(".answer")).to_have_text(ANSWER)
    expect(tab.locator(".note")).to_contain_text("in context")

    reasoning = tab.locator(".reasoning .markdown")
    expect(reasoning).to_be_hidden()
    tab.press(".reasoning summary", "Enter")
    expect(reasoning).to_be_visible()
    direct = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}]})[1]
    expect(reasoning).to_have_text(direct["choices"][0]["message"]["reasoning"], use_inner_text=True)
    assert all(address.startswith(f"{server.url}/") for address in addresses)


def test_the_history_system_prompt_and_thinking_switch_are_sent(page):
    assert ask(page, QUESTION)["thinking"] is None  # the server's default stands
    page.uncheck("#thinking")
    page.fill("#system", "Be brief.")
    script_reply(page, "Yes.")
    body = ask(page, "Sure?")
    said = [(message["role"], message["content"].strip()) for message in body["messages"]]
    assert said == [("system", "Be brief."), ("user", QUESTION), ("assistant", ANSWER), ("user", "Sure?")]
    assert body["thinking"] is False


def test_stop_cancels_the_reply_on_the_server_and_keeps_its_text(page, server):
    for stop in (lambda: page.click("#stop"), lambda: page.keyboard.press("Escape")):
        make_endless(page)
        send(page, QUESTION)
        expect(page.locator(".running .answer")).to_contain_text(ANSWER)
        expect(page.locator("#condition")).to_have_text("Generating")
        expect(page.locator("#figures")).to_contain_text(re.compile(r"Active replies1Tokens a second[1-9]"))
        send(page, "typed meanwhile")
        stop()
        expect(page.locator(".note").last).to_have_text("Stopped")
        wait_for(lambda: server.metric("active_replies") == 0)
        expect(page.locator(".answer")).to_contain_text(ANSWER)
        expect(page.locator("#message")).to_have_value("typed meanwhile")
        expect(page.locator("#message")).to_be_focused()
        expect(page.locator("#notice")).to_be_hidden()
        page.click("#new-chat")


@pytest.mark.skipif(IN_FIREFOX, reason="Firefox's driver cannot play an input method")
def test_enter_during_a_korean_composition_does_not_send(page):
    devtools = page.context.new_cdp_session(page)
    page.focus("#message")
    for syllable in ("ㅎ", "하", "한"):
        devtools.send("Input.imeSetComposition", {"text": syllable, "selectionStart": 1, "selectionEnd": 1})
    enter = {"type": "rawKeyDown", "key": "Enter", "code": "Enter"}
    devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 13})
    assert page.locator(".turn").count() == 0

    # Safari ends the composition first. Its keydown then has isComposing false, and the key code 229.
    devtools.send("Input.insertText", {"text": "한"})
    devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})
    assert page.locator(".turn").count() == 0

    page.keyboard.press("Shift+Enter")
    page.keyboard.insert_text("글")
    script_reply(page, "네.")
    with page.expect_request(CHAT):
        page.keyboard.press("Enter")
    assert page.evaluate("window.posted")["messages"] == [{"role": "user", "content": "한\n글"}]
    expect(page.locator("#message")).to_have_value("")


def test_copy_and_a_retry_that_fails(page):
    script_reply(page, "**First**")
    ask(page, QUESTION)
    page.click(".turn footer >> text=Copy")
    assert clipboard(page) == "**First**"

    page.route(CHAT, lambda route: route.abort(), times=1)
    page.click("text=Retry")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    expect(page.locator(".answer")).to_have_text("First")
    page.click("text=Retry")
    expect(page.locator(".answer")).to_have_text(ANSWER)


def test_a_reply_that_has_only_reasoning_is_copied_but_not_sent_as_an_answer(page):
    script_reply(page, "Hmm", field="reasoning_content")
    ask(page, QUESTION)
    page.click(".turn footer >> text=Copy")
    assert clipboard(page) == "Hmm"
    assert [message["role"] for message in ask(page, "Well?")["messages"]] == ["user", "user"]


def test_a_reload_keeps_the_chat_and_the_draft(page):
    ask(page, QUESTION)
    page.fill("#message", "half a thought")
    page.reload()
    expect(page.locator(".answer")).to_have_text(ANSWER)
    expect(page.locator("#message")).to_have_value("half a thought")


def test_a_long_chat_opens_at_its_end_and_only_its_last_turn_can_be_edited(tab, server):
    turns = [{"question": f"q{n}", "reasoning": "", "answer": "line\n" * 20, "note": ""} for n in range(33)]
    tab.add_init_script(f"if (location.host) sessionStorage['exaone-mlx:turns'] = JSON.stringify({turns})")
    tab.goto(server.url)
    edit = tab.get_by_role("button", name="Edit")
    expect(edit).to_be_in_viewport()
    edit.click()
    expect(tab.locator("#message")).to_have_value("q32")


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page):
    script_reply(page, "a\n" * 100)
    ask(page, "go")
    expect(page.locator(".turn footer")).to_be_in_viewport()
    make_endless(page)
    send(page, QUESTION)
    expect(page.locator(".running .answer")).not_to_be_empty()
    expect(page.locator(".running .answer")).to_be_in_viewport()
    page.press("#scroller", "Home")
    expect(page.locator(".question").first).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator(".note").last).to_have_text("Stopped")
    page.wait_for_timeout(200)  # a few frames, in which the view would have jumped
    assert page.evaluate("document.getElementById('scroller').scrollTop") < 100


def test_a_stream_that_fails_or_just_ends_is_not_taken_for_a_whole_reply(page):
    failure = 'data: {"error": {"message": "the server is shutting down"}}\n\n'
    for ending, complaint in ((failure, "the server is shutting down"), ("", "was lost before the reply ended")):
        script_reply(page, "Half of", ending)
        ask(page, QUESTION)
        expect(page.locator("#notice")).to_contain_text(complaint)
        expect(page.locator(".answer").last).to_have_text("Half of")
        expect(page.locator(".note").last).to_have_text("Interrupted")


def test_an_overflow_and_a_server_that_goes_lose_nothing(tab):
    with serving("--temp", 0, "--memory-limit", 2**28) as server:
        tab.goto(server.url)
        too_long = "7 " * server.call("/status")[1]["context_length"]
        ask(tab, too_long)
        expect(tab.locator("#notice")).to_contain_text("does not fit in the context")
        assert tab.inner_text("#notice").count("context") == 1
        assert tab.input_value("#message") == too_long
        expect(tab.locator(".turn")).to_have_count(0)

        make_endless(tab)
        send(tab, QUESTION)
        expect(tab.locator(".answer")).to_contain_text(ANSWER)
    expect(tab.locator("#notice")).to_contain_text("was lost before the reply ended")
    expect(tab.locator(".answer")).to_contain_text(ANSWER)
    expect(tab.locator("#condition")).to_have_text("Offline")
    ask(tab, "Still there?")
    expect(tab.locator("#notice")).to_contain_text("cannot be reached")
    expect(tab.locator("#message")).to_have_value("Still there?")


def test_a_wrong_key_loses_nothing_and_the_right_one_is_never_shown(tab, locked_server):
    tab.goto(locked_server.url)
    expect(tab.locator("#key")).to_be_focused()
    ask(tab, QUESTION)
    for wrong in ("guess", "열쇠"):
        tab.click("text=Dismiss")
        tab.fill("#key", wrong)
        tab.press("#key", "Enter")
        expect(tab.locator("#notice")).to_contain_text("The API key is missing or wrong")
        expect(tab.locator("#key")).to_have_value("")
    tab.fill("#key", KEY)
    tab.press("#key", "Enter")
    expect(tab.locator("#key-form")).to_be_hidden()
    expect(tab.locator("#thinking")).not_to_be_checked()  # this server has --no-think
    tab.keyboard.press("Enter")
    expect(tab.locator(".answer")).to_have_text(ANSWER)
    tab.reload()
    expect(tab.locator("#condition")).to_have_text("Ready")
    assert KEY not in tab.content() + tab.url


def test_a_narrow_window_fits_and_reaches_the_panel(page):
    page.set_viewport_size({"width": 360, "height": 640})
    script_reply(page, f"{'x' * 300}\n```\n{'y' * 300}\n```\n{'| wide ' * 30}|\n{'|---' * 30}|\n")
    ask(page, "z" * 300)
    assert page.evaluate("[...document.querySelectorAll('html, #scroller')].every((n) => n.scrollWidth <= 360)")
    expect(page.locator("#figures")).to_be_hidden()
    page.press("#toggle-panel", "Enter")
    expect(page.locator("#figures")).to_be_in_viewport()

    make_endless(page)
    send(page, QUESTION)
    expect(page.locator(".running .answer")).to_contain_text(ANSWER)
    page.click("#toggle-panel")
    expect(page.locator("#figures")).to_be_in_viewport()
    page.click("#stop")
    expect(page.locator(".note").last).to_have_text("Stopped")


@pytest.mark.skipif(IN_FIREFOX, reason="Firefox's driver cannot play a touch screen")
def test_on_a_phone_enter_adds_a_line(browser, server):
    with browser.new_context(has_touch=True) as context:
        phone = context.new_page()
        phone.goto(server.url)
        send(phone, "one")
        expect(phone.locator("#message")).to_have_value("one\n")


def test_the_notices_clear_when_the_server_comes_back_even_with_no_key(tab):
    with serving("--api-key", KEY) as locked:
        tab.goto(locked.url)
        ask(tab, QUESTION)
        expect(tab.locator("#notice")).to_contain_text("API key")
    expect(tab.locator("#condition")).to_have_text("Offline")  # or the toy might be back between two polls
    for _ in range(2):
        with serving("--port", locked.port):
            expect(tab.locator("#condition")).to_have_text("Ready")
            expect(tab.locator("#notice")).to_be_hidden()
            expect(tab.locator("#key-form")).to_be_hidden()
        send(tab, QUESTION)
        expect(tab.locator("#notice")).to_contain_text("cannot be reached")
