"""Time the server's page in Chromium, on long replies and long chats: python -m tools.measure.page

The page is the real one, and its replies are scripted, so that only the browser is timed. Each case runs at two sizes,
and fails if a frame costs over twice as much at the larger, which is eight times as long.
"""

import sys
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Page, Route

from exaone_mlx.server import page_files
from tools.rigs.browser import chromium

ADDRESS = "http://localhost/"  # never contacted: the browser's requests are answered in this process
SIZES = (16_000, 128_000)  # characters; the larger is about the default limit of 32,768 tokens
TURNS = (50, 400)
FRAME_CHARACTERS = 400
MAX_GROWTH = 2
PROSE = "A **bold** claim with `code`, 그리고 한국어 문장이 이어집니다. "
MIXED = f"## Part\n\n{PROSE * 4}\n\n- {PROSE}\n- {PROSE}\n\n```python\nx = 1\nprint(x)\n```\n\n"
REPLIES = {  # how each starts, and what it then repeats
    "mixed Markdown": ("", MIXED),
    "one line": ("", PROSE),
    "one list": ("", f"1. {PROSE}\n"),
    "one code block": ("```\n", "total = sum(value for value in values)\n"),
    "one table": ("| a | b |\n|---|---|\n", f"| {PROSE} | 12 |\n"),
    "formulas": ("", "So $x^2 \\le y$, and\n\\[\n\\frac{a}{b} = \\sqrt{c}\n\\]\n"),
    "unclosed marks": ("", "**a [b `` *c ~~d "),
}
# Sends `window.reply` in chunks of four characters, a frame's worth at a time, each once the last is drawn.
SCRIPTED_FETCH = """
const realFetch = window.fetch;
window.fetch = async (path, options) => {
  if (path === "status") return new Promise(() => {});
  if (path === "markdown") return realFetch(path, options);
  const event = (content) => `data: ${JSON.stringify({ choices: [{ delta: { content } }] })}\\n\\n`;
  const frames = window.reply.match(/.{1,FRAME_CHARACTERS}/gs).values();
  const pull = async (stream) => {
    const answer = document.getElementById("turns").lastChild.lastChild.querySelector(":scope > .answer");
    await new Promise(requestAnimationFrame);
    if (answer.ariaBusy === "true") {
      await new Promise((resolve) => {
        const observer = new MutationObserver(() => resolve(observer.disconnect()));
        observer.observe(answer, { attributeFilter: ["aria-busy"] });
      });
    }
    const { value, done } = frames.next();
    stream.enqueue(new TextEncoder().encode(done ? "data: [DONE]\\n\\n" : value.match(/.{1,4}/gs).map(event).join("")));
  };
  return new Response(new ReadableStream({ pull }));
};
""".replace("FRAME_CHARACTERS", str(FRAME_CHARACTERS))


def open_page(browser: Browser, turns: int) -> Page:
    files = page_files.load()

    def answer(route: Route) -> None:
        path = urlsplit(route.request.url).path
        if path == "/markdown":
            route.fulfill(body=page_files.parse_markdown(route.request.post_data_buffer))
            return
        file = files[path]
        route.fulfill(body=file.content, content_type=file.media_type, headers=page_files.HEADERS)

    page = browser.new_page()
    page.route("**/*", answer)
    page.add_init_script(SCRIPTED_FETCH)
    turn = {"question": PROSE, "reasoning": PROSE * 10, "answer": MIXED * 3, "note": ""}
    page.add_init_script(f"sessionStorage['exaone-mlx:turns'] = JSON.stringify(Array({turns}).fill({turn}))")
    page.goto(ADDRESS)
    page.wait_for_function("() => !document.querySelector('[aria-busy=true]')", polling=500, timeout=120_000)
    page.wait_for_timeout(300)  # for the first layout, which is no part of a reply
    return page


def frame_milliseconds(browser: Browser, start: str, repeated: str, size: int, turns: int = 0) -> float:
    """The main thread's mean CPU time for a frame of the reply: scripts, style, layout and paint."""
    page = open_page(browser, turns)
    page.evaluate("text => { window.reply = text }", (start + repeated * size)[:size])
    page.fill("#message", "go")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_seconds() -> float:
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    before = busy_seconds()
    page.evaluate("""() => new Promise((resolve) => {
      document.getElementById("composer").requestSubmit();
      new MutationObserver(resolve).observe(document.getElementById("stop"), { attributes: true });
    })""")
    seconds = busy_seconds() - before
    if page.is_visible("#notice"):
        sys.exit(page.inner_text("#notice"))
    page.close()
    return 1000 * seconds / (size / FRAME_CHARACTERS)


def main() -> None:
    too_slow = []

    def report(name: str, small: float, large: float) -> None:
        print(f"{name:<32}{small:6.1f}{large:6.1f}", flush=True)
        if large > MAX_GROWTH * small:
            too_slow.append(name)

    print(f"CPU milliseconds a frame, for replies of {SIZES[0]} and {SIZES[1]} characters")
    with chromium() as browser:
        for name, (start, repeated) in REPLIES.items():
            report(name, *(frame_milliseconds(browser, start, repeated, size) for size in SIZES))
        chats = (frame_milliseconds(browser, "", MIXED, SIZES[0], turns) for turns in TURNS)
        report(f"after {TURNS[0]} and {TURNS[1]} turns", *chats)
    if too_slow:
        sys.exit(f"slows down with length: {', '.join(too_slow)}")


if __name__ == "__main__":
    main()
