"""MLX streams for our own threads."""

import queue

import mlx.core as mx

# Every CPU stream has a thread that MLX never ends. So a closed model's streams go to the next one.
_unused: "queue.SimpleQueue[mx.Stream]" = queue.SimpleQueue()


class Streams:
    def take(self) -> None:
        """Give the calling thread a default CPU stream. Its GPU stream is its own, and costs no thread."""
        try:
            self._cpu = _unused.get_nowait()
        except queue.Empty:
            self._cpu = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(self._cpu)

    def give_back(self) -> None:
        """From the same thread, as the last thing that it does."""
        mx.synchronize()
        mx.synchronize(self._cpu)
        mx.clear_streams()
        _unused.put(self._cpu)
