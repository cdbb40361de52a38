"""Reasoning that ends, when the user asks or in a loop."""

from playwright.sync_api import expect

from tests.page.driver import ANSWER, QUESTION, add_fields, make_endless, send


def test_answer_now_can_be_tried_again_and_goes_with_the_reasoning(page):
    add_fields(page, max_tokens=200_000, logit_bias={"55": -100}, end_loops=False, choice=["Z"])
    send(page, QUESTION)
    expect(page.locator(".reasoning")).to_be_visible()
    page.route("**/control", lambda route: route.abort(), times=1)
    page.click("#answer-now")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    page.click("#answer-now")
    expect(page.locator(".answer")).to_have_text("Z")
    expect(page.locator("#answer-now")).to_be_hidden()
    expect(page.locator("#message")).to_be_focused()
    expect(page.locator(".note")).not_to_contain_text("repeated")


def test_a_reply_that_is_answering_has_no_such_button(page):
    make_endless(page)
    send(page, QUESTION)
    expect(page.locator(".running .answer")).to_contain_text(ANSWER)
    expect(page.locator("#answer-now")).to_be_hidden()


def test_a_loop_that_was_ended_is_noted(page):
    add_fields(page, logit_bias={"200": 100}, choice=["Z"])
    send(page, QUESTION)
    expect(page.locator(".answer")).to_have_text("Z")
    expect(page.locator(".note")).to_contain_text("The reasoning only repeated itself")
