"""When the prompt cache on disk is read."""

import io

import mlx.core as mx

from exaone_mlx import load
from exaone_mlx.engine.cache import disk_files
from tools.models import checkpoints


def test_a_stored_prefix_is_read_before_the_device_is_given_it(tiny_folder, tmp_path, monkeypatch):
    """Metal ends GPU work that waits for seconds, as it would for a disk that has gone to sleep."""
    prompt, graphs, checksum = checkpoints.tokens(40), [], disk_files._checksum

    def note_graph(arrays):
        graphs.append(io.StringIO())
        mx.export_to_dot(graphs[-1], *arrays)
        return checksum(arrays)

    monkeypatch.setattr(disk_files, "_checksum", note_graph)
    for _ in range(2):
        with load(tiny_folder, prompt_cache_dir=tmp_path) as llm:
            result = llm.generate(prompt, max_tokens=1)
    assert result.stats.cached_tokens
    assert not any("Load" in graph.getvalue() for graph in graphs)
