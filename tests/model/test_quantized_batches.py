"""Several spans in one pass, each over a quantized KV cache."""

import io

import mlx.core as mx
import pytest

from exaone_mlx.model.cache import GlobalCache
from exaone_mlx.model.linear import Format
from exaone_mlx.model.runner import Span, attend


def new_span(rows):
    return Span([GlobalCache(Format(8, 64), capacity=rows)], 0, rows)


@pytest.mark.parametrize(("rows", "unpacks"), [(8, False), (9, True)])
def test_a_cache_is_unpacked_only_after_the_span_before_it_has_attended(rows, unpacks):
    qkv = [mx.random.normal((2 * rows, heads, 1, 64), key=mx.random.key(i)) for i, heads in enumerate((4, 2, 2))]
    spans = [new_span(rows), new_span(rows)]
    together = attend(spans, 0, qkv)

    graph = io.StringIO()
    mx.export_to_dot(graph, *spans[1].caches[0].arrays)
    waits_for_attention = "Softmax" in graph.getvalue() or "ScaledDotProductAttention" in graph.getvalue()
    assert waits_for_attention == unpacks

    alone = [attend([new_span(rows)], 0, [x[start : start + rows] for x in qkv]) for start in (0, rows)]
    assert mx.array_equal(together, mx.concatenate(alone))
