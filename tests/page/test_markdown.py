"""What the model writes is shown as Markdown, and never becomes HTML."""

import random

import pytest
from playwright.sync_api import expect

from tests.page.driver import ask, clipboard, script_reply

# The HTML of a reply that comes in these pieces, without the wrappers that only serve layout.
RENDER = """async (pieces) => {
  const { MarkdownView } = await import("./page/markdown.js");
  const view = new MarkdownView();
  for (const piece of pieces) {
    view.append(piece);
    view.flush();
  }
  view.node.querySelectorAll(".line + .line").forEach((line) => line.before("\\n"));
  view.node.querySelectorAll("figcaption, p:empty").forEach((node) => node.remove());
  view.node.querySelectorAll("div, span, figure").forEach((node) => node.replaceWith(...node.childNodes));
  return view.node.innerHTML;
}"""
EXAMPLES = {
    "# Title\none\ntwo\n\n---": "<h2>Title</h2><p>one\ntwo</p><hr>",
    "**굵게**는 *a* ~~b~~ `**c**`": "<p><strong>굵게</strong>는 <em>a</em> <del>b</del> <code>**c**</code></p>",
    "**a *b* c** ``x`y``": "<p><strong>a <em>b</em> c</strong> <code>x`y</code></p>",
    r"2*3*4, 2**3 + 4**5, a * b, __init__, \(x *y* z\)": r"<p>2*3*4, 2**3 + 4**5, a * b, __init__, \(x *y* z\)</p>",
    "3. a\n   - b\n\n7. c\nend": (
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li value="7"><p>c</p></li></ol><p>end</p>'
    ),
    "- a\n  ```sh\n  if x:\n    # y\n  ```\n": "<ul><li><p>a</p><pre>if x:\n  # y</pre></li></ul>",
    "````\n```\n````\n> q": "<pre>```</pre><blockquote>q</blockquote>",
    "| a | b |\n|---|--:|\n| 1 \\| 2 | 3 |": (
        '<table><thead><tr><th class="left">a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td class="left">1 | 2</td><td class="right">3</td></tr></tbody></table>'
    ),
    "a | b\n|-- no table": "<p>a | b\n|-- no table</p>",
}


def test_examples_whole_and_a_character_at_a_time(page):
    for source, html in EXAMPLES.items():
        assert page.evaluate(RENDER, [source]) == html
        assert page.evaluate(RENDER, list(source)) == html


def test_the_result_does_not_depend_on_where_the_stream_is_cut(page):
    rng = random.Random(0)
    parts = [*EXAMPLES, "\n", "\n", "\r\n", "  ", "```", "| x |\n" * 70, "- y\n" * 70, "word " * 900]
    for _ in range(20):
        source = "".join(rng.choices(parts, k=25))
        cuts = [0, *sorted(rng.sample(range(len(source)), len(source) // 20)), len(source)]
        pieces = [source[start:end] for start, end in zip(cuts, cuts[1:])]
        assert page.evaluate(RENDER, pieces) == page.evaluate(RENDER, [source])


def test_html_stays_text_and_an_image_is_only_a_link(page, server):
    html = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> [a](javascript:void(0))"
    script_reply(page, f"{html}\n\n![chart]({server.url}/chart.png)")
    ask(page, html)
    expect(page.locator(".question")).to_have_text(html)
    expect(page.locator(".answer p").first).to_have_text(html)
    expect(page.locator("#turns :is(img, script)")).to_have_count(0)
    expect(page.locator("#turns a")).to_have_attribute("href", f"{server.url}/chart.png")
    expect(page.locator("#turns a")).to_have_attribute("rel", "noopener noreferrer")


def test_the_browser_itself_refuses_to_parse_html(page):
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_code_is_copied_exactly(page, has_clipboard_api):
    code = "def f():\n\n\treturn '" + "😀" * 5000 + "'\n" + "pass\n" * 200 + f"f({has_clipboard_api})"
    script_reply(page, f"```python\n{code}\n```")
    ask(page, "go")
    if not has_clipboard_api:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined, configurable: true })")
    page.click(".answer >> text=Copy")
    expect(page.locator(".answer button")).to_have_text("Copied")
    page.evaluate("delete navigator.clipboard")
    assert clipboard(page) == code
