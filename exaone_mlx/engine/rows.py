"""From the works of a pass to arrays with a row for each token, and from rows of logits to samples."""

from itertools import chain, groupby

import mlx.core as mx

from ..model.spans import split_rows
from .sampling import noise_keys, sample
from .work import Samples, Tokens, Work


def join(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)


def token_array(pieces: list[Tokens]) -> mx.array:
    """Tokens from the host and from the device, end to end, in as few uploads as can be."""
    arrays: list[mx.array] = []
    for on_host, run in groupby(filter(len, pieces), key=lambda piece: isinstance(piece, list)):
        if on_host:
            arrays.append(mx.array(list(chain.from_iterable(run)), mx.uint32))
        else:
            arrays.extend(run)
    return join(arrays)


def sample_rows(logits: mx.array, works: list[Work], counts: list[int], ahead: int) -> Samples:
    """Row i of a work gives its token at `end + ahead + i`. Any `ahead` but 0 is drafting."""
    keys = []
    for work, count in zip(works, counts, strict=True):
        first = work.sequence.noise + work.end + ahead
        keys.append(list(range(first, first + count)))

    settings = {work.sequence.request.sampling for work in works}
    if len(settings) == 1 and not any(work.sequence.adjusts_logits for work in works):
        return Samples(*sample(logits, noise_keys(list(chain.from_iterable(keys))), settings.pop()))

    drafting = ahead > 0
    tokens, confidence = [], []
    for work, own_keys, (rows,) in zip(works, keys, split_rows([logits], counts), strict=True):
        verifies_drafts = work.draft.length and not drafting
        rows = work.sequence.adjust(rows, work.drafts if verifies_drafts else None, drafting)
        own_tokens, own_confidence = sample(rows, noise_keys(own_keys), work.sequence.request.sampling)
        tokens.append(own_tokens)
        confidence.append(own_confidence)
    return Samples(join(tokens), join(confidence))
