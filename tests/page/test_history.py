"""Chats outlast their tab, until they are deleted."""

from playwright.sync_api import expect

from tests.page.driver import ANSWER, QUESTION, ask, expect_answers, make_endless, open_chat, script_reply, send


def say(page, question, answer):
    script_reply(page, answer)
    return ask(page, question)


def expect_chats(page, *titles):
    page.click("#show-history")
    expect(page.locator("#history")).to_be_visible()
    expect(page.locator("#chats .open span")).to_have_text(list(titles))
    page.keyboard.press("Escape")


def another_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def test_a_chat_is_continued_in_a_later_tab_with_its_own_system_prompt(page):
    page.fill("#system", "Be brief.")
    say(page, "<b>하나</b>", "First")
    page.click("#new-chat")
    say(page, "two", "Second")
    expect_chats(page, "two", "<b>하나</b>")
    later = another_tab(page)
    page.close()

    later.fill("#system", "Be kind.")
    open_chat(later, "<b>하나</b>")
    expect_chats(later, "two", "<b>하나</b>")  # looking at a chat does not move it
    said = [message["content"] for message in say(later, "and?", "Third")["messages"]]
    assert said == ["Be brief.", "<b>하나</b>", "First", "and?"]
    expect_chats(later, "<b>하나</b>", "two")
    later.click("#new-chat")
    expect(later.locator("#system")).to_have_value("Be kind.")


def test_two_tabs_that_continue_one_chat_both_keep_their_turns(page):
    say(page, "one", "First")
    expect_chats(page, "one")
    other = another_tab(page)
    open_chat(other, "one")
    for tab, answer in ((page, "Left"), (other, "Right")):
        say(tab, "two", answer)
        tab.click("#new-chat")
    expect_chats(other, "one", "one")
    for place, answer in enumerate(["Right", "Left"]):
        open_chat(other, "one", place)
        expect_answers(other, "First", answer)


def test_deleting_asks_first_and_no_idle_tab_brings_the_chat_back(page):
    say(page, "one", "First")
    expect_chats(page, "one")
    other = another_tab(page)
    open_chat(other, "one")
    page.click("#show-history")
    for answer, left in (("dismiss", 1), ("accept", 0)):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        page.get_by_role("button", name="Delete one").click()
        expect(page.locator("#chats li")).to_have_count(left)
        expect(page.locator(".turn")).to_have_count(left)
    for tab in (other, page):
        tab.reload()
        expect_chats(tab)


def test_a_retry_and_a_reply_that_a_reload_cut_short_stay_in_one_chat(page):
    say(page, "one", "First")
    script_reply(page, "Again")
    page.get_by_role("button", name="Retry").click()
    expect_answers(page, "Again")
    expect(page.locator("#send")).to_be_visible()
    make_endless(page)
    send(page, QUESTION)
    expect(page.locator(".running .answer")).to_contain_text(ANSWER)
    page.reload()
    page.click("#new-chat")
    expect_chats(page, "one")
    open_chat(page, "one")
    expect(page.locator(".answer")).to_contain_text(["Again", ANSWER])


def test_a_chat_that_cannot_be_kept_says_so_and_is_not_left_unasked(page):
    page.evaluate("() => { indexedDB.open = () => { throw new DOMException('blocked', 'SecurityError') } }")
    say(page, "one", "First")
    expect(page.locator("#notice")).to_contain_text("could not be saved")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.click("#new-chat")
    expect_answers(page, "First")
    page.reload()
    expect_chats(page, "one")
