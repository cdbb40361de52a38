// Keeps the end of the conversation in view, unless the reader has scrolled up.

const NEAR_END_PIXELS = 8;
const UPWARD_KEYS = ["ArrowUp", "PageUp", "Home"];

export class Follower {
  #scroller;
  #following = true;
  #lastTop = 0;

  constructor(scroller, content) {
    this.#scroller = scroller;
    scroller.addEventListener("scroll", () => this.#noteScroll());
    // These are heard directly, since following would cancel a smooth scroll before it had moved.
    scroller.addEventListener("wheel", (event) => this.#releaseIf(event.deltaY < 0), { passive: true });
    scroller.addEventListener("keydown", (event) => this.#releaseIf(UPWARD_KEYS.includes(event.key)));
    // Someone who unfolds the reasoning of an ended reply wants its start, not its end.
    content.addEventListener("click", ({ target }) => {
      if (target.matches(".turn:not(.running) summary")) this.#following = false;
    });
    const observer = new ResizeObserver(() => {
      if (this.#following) this.follow();
    });
    observer.observe(content);
    observer.observe(scroller);
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
  }

  #releaseIf(upward) {
    if (upward && this.#scroller.scrollTop > 0) this.#following = false;
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const nearEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
    if (nearEnd && scrollTop > this.#lastTop) this.#following = true;
    if (!nearEnd && scrollTop < this.#lastTop) this.#following = false;
    this.#lastTop = scrollTop;
  }
}
