"""What the model writes is shown as Markdown, and never becomes HTML."""

import random

import pytest
from playwright.sync_api import expect

from tests.page.driver import ask, clipboard, script_reply

# The HTML of a reply that comes in these pieces, without the wrappers that only serve layout.
RENDER = """async (pieces) => {
  const { MarkdownView } = await import("./page/markdown.js");
  const view = new MarkdownView();
  const setTimer = window.setTimeout;
  for (const piece of pieces) {
    window.setTimeout = () => 0; // this script draws the view, without the page's pause between updates
    view.append(piece);
    window.setTimeout = setTimer;
    while (view.node.ariaBusy === "true") await view.draw();
  }
  view.node.querySelectorAll(".line + .line").forEach((line) => line.before("\\n"));
  view.node.querySelectorAll("figcaption, .plain").forEach((node) => node.remove());
  view.node.querySelectorAll("div, span, figure").forEach((node) => node.replaceWith(...node.childNodes));
  return view.node.innerHTML;
}"""
EXAMPLES = {
    "# Title\none\n\ntwo\n---": '<h2>Title</h2><p>one</p><p class="gap">two</p><hr>',
    "**참고:**3번 *a* ~~b~~ `**c**`": "<p><strong>참고:</strong>3번 <em>a</em> <s>b</s> <code>**c**</code></p>",
    r"2*3*4 src/*/a/*.py __init__ C:\a\_x \(x *y* z": r"<p>2*3*4 src/*/a/*.py __init__ C:\a\_x \(x *y* z</p>",
    "1. a\n   - b\n1. c\nend": (
        '<ol><li value="1"><p>a</p><ul><li><p>b</p></li></ul></li><li value="2"><p>c</p></li></ol><p>end</p>'
    ),
    "- ```sh\n  if x:\n    # y\n  ```\nz": "<ul><li><pre>if x:\n  # y</pre></li></ul><p>z</p>",
    "````\n```\n````\n> - q": "<pre>```</pre><blockquote><ul><li><p>q</p></li></ul></blockquote>",
    "| a | b |\n|---|--:|\n| 1 \\| 2 | 3 |": (
        '<table><thead><tr><th class="left">a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td class="left">1 | 2</td><td class="right">3</td></tr></tbody></table>'
    ),
    "a | b\n|-- no table": "<p>a | b</p><p>|-- no table</p>",
    "\\[\nx\n- 3\n\\]": '<p><math display="block"><mi>x</mi><mo>−</mo><mn>3</mn></math></p>',
    r"$\unknown *a* b$": r"<p>$\unknown *a* b$</p>",
}


def test_examples_whole_and_a_character_at_a_time(page):
    for source, html in EXAMPLES.items():
        assert page.evaluate(RENDER, [source]) == html
        assert page.evaluate(RENDER, list(source)) == html


def test_the_result_does_not_depend_on_where_the_stream_is_cut(page):
    rng = random.Random(0)
    parts = [*EXAMPLES, "\n", "\n", "\r\n", "  ", "```", "| x |\n" * 70, "- y\n" * 70, "word " * 900]
    for _ in range(4):
        source = "".join(rng.choices(parts, k=25))
        cuts = [0, *sorted(rng.sample(range(len(source)), 40)), len(source)]
        pieces = [source[start:end] for start, end in zip(cuts, cuts[1:])]
        assert page.evaluate(RENDER, pieces) == page.evaluate(RENDER, [source])


def test_formulas_are_laid_out_under_the_pages_policy(page):
    script_reply(page, r"$\frac{1}{2}$ and $$\begin{aligned}a&=\boxed{b}\\&=\|v\|\end{aligned}$$")
    ask(page, "go")
    top, bottom = (page.locator("mfrac > mn").nth(index).bounding_box() for index in range(2))
    assert top["y"] + top["height"] <= bottom["y"]
    expect(page.locator("mtd").first).to_have_css("text-align", "right")
    expect(page.locator("mtr").last).to_have_text("=‖v‖")


def test_a_reloaded_chat_is_readable_until_the_server_can_parse_it(page):
    script_reply(page, "**Kept**")
    ask(page, "go")
    page.route("**/markdown", lambda route: route.abort())
    with page.expect_request("**/markdown"):
        page.reload()
    expect(page.locator(".answer")).to_have_text("**Kept**")
    page.unroute("**/markdown")
    expect(page.locator(".answer")).to_have_text("Kept")


def test_html_stays_text_and_an_image_is_only_a_link(page, server):
    html = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> [a](javascript:void(0))"
    script_reply(page, f"{html}\n\n![chart]({server.url}/chart.png)")
    ask(page, html)
    expect(page.locator(".question")).to_have_text(html)
    expect(page.locator(".answer p").first).to_have_text(html)
    expect(page.locator("#turns :is(img, script)")).to_have_count(0)
    expect(page.locator("#turns a")).to_have_attribute("href", f"{server.url}/chart.png")
    expect(page.locator("#turns a")).to_have_attribute("rel", "noopener noreferrer")


def test_the_browser_itself_refuses_to_parse_html(browser, server):
    with browser.new_page() as page, pytest.raises(Exception, match="TrustedHTML|blocked by CSP"):
        page.goto(server.url)
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_code_is_copied_exactly(page, has_clipboard_api):
    code = "def f():\n\n\treturn '" + "😀" * 5000 + "'\n" + "pass\n" * 200 + f"f({has_clipboard_api})"
    script_reply(page, f"```python\n{code}\n```")
    ask(page, "go")
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")
    if not has_clipboard_api:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined, configurable: true })")
    page.click(".answer >> text=Copy")
    expect(page.locator(".answer button")).to_have_text("Copied")
    page.evaluate("delete navigator.clipboard")
    assert clipboard(page) == code
