"""Nothing finished is lost by one slip, with or without a reload after it."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.driver import (
    ANSWER,
    CHAT,
    QUESTION,
    ask,
    double_click,
    expect_answers,
    make_endless,
    open_chat,
    script_reply,
    send,
)


@pytest.fixture
def chat(page):
    for question, answer in (("one", "First"), (QUESTION, "Second")):
        script_reply(page, answer)
        ask(page, question)
    expect_answers(page, "First", "Second")
    return page


@pytest.fixture(params=["stay", "reload"])
def maybe_reload(request, page):
    return page.reload if request.param == "reload" else lambda: None


def hold_in_prefill(page):
    page.route(CHAT, lambda route: None, times=1)


def test_an_edit_can_be_cancelled(chat, maybe_reload):
    chat.fill("#message", "a draft")
    double_click(chat.get_by_role("button", name="Edit"))
    maybe_reload()
    expect(chat.locator("#message")).to_have_value(f"{QUESTION}\n\na draft")
    chat.click("text=Cancel edit")
    expect(chat.locator("#message")).to_have_value("a draft")
    script_reply(chat, "Third")
    ask(chat, "three")
    expect_answers(chat, "First", "Second", "Third")


def test_an_edit_replaces_the_turn_and_keeps_it_as_another_reply(chat, maybe_reload):
    chat.get_by_role("button", name="Edit").click()
    maybe_reload()
    script_reply(chat, "Other")
    assert [message["content"] for message in ask(chat, "two")["messages"]] == ["one", "First", "two"]
    for question, answer in ((QUESTION, "Second"), ("two", "Other")):
        maybe_reload()
        chat.click("text=Other reply")
        expect_answers(chat, "First", answer)
        expect(chat.locator(".question").last).to_have_text(question)


@pytest.mark.parametrize("words_came", [False, True])
@pytest.mark.parametrize("slip", ["Escape", "reload"])
def test_a_retry_that_is_cut_short_keeps_the_answer(chat, words_came, slip):
    make_endless(chat) if words_came else hold_in_prefill(chat)
    with chat.expect_request(CHAT):
        chat.get_by_role("button", name="Retry").click()
    if words_came:
        expect(chat.locator(".running .answer")).to_have_text(re.compile(r"\w"))
    chat.reload() if slip == "reload" else chat.keyboard.press("Escape")
    if words_came:
        chat.click("text=Other reply")
    expect_answers(chat, "First", "Second")
    expect(chat.locator("#message")).to_have_value("")


def test_a_new_chat_keeps_the_previous_one(chat, maybe_reload):
    chat.click("#new-chat")
    chat.click("#new-chat")
    maybe_reload()
    script_reply(chat, "New")
    ask(chat, "new")
    for title, answers in (("one", ["First", "Second"]), ("new", ["New"])):
        open_chat(chat, title)
        maybe_reload()
        expect_answers(chat, *answers)


def test_a_reload_during_prefill_gives_the_question_back(chat):
    hold_in_prefill(chat)
    with chat.expect_request(CHAT):
        send(chat, "three")
    chat.reload()
    expect(chat.locator("#message")).to_have_value("three")
    script_reply(chat, "Third")
    said = [message["content"] for message in ask(chat, "three")["messages"]]
    assert said == ["one", "First", QUESTION, "Second", "three"]


def test_the_second_click_on_send_or_stop_does_nothing(page):
    make_endless(page)
    page.fill("#message", QUESTION)
    double_click(page.locator("#send"))
    expect(page.locator(".running .answer")).to_contain_text(ANSWER)
    page.fill("#message", "a draft")
    double_click(page.locator("#stop"))
    expect(page.locator(".note")).to_have_text("Stopped")
    expect(page.locator("#message")).to_have_value("a draft")
