"""The quality report of a calibrated conversion."""

import json

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import convert, load
from exaone_mlx.converter import corpus, report, tensors
from exaone_mlx.model.linear import Format, Linear
from tests.support.conversions import both_agree


def log_probabilities(llm, documents):
    logits = mx.concatenate([llm.logits(document) for document in documents])
    return logits - mx.logsumexp(logits, -1, keepdims=True)


def kl(llm, original, documents):
    return (mx.exp(original) * (original - log_probabilities(llm, documents))).sum(-1).mean().item()


def test_calibration_lowers_the_error_and_the_report_measures_it(demo, converted_demo, tmp_path):
    documents, report = corpus.bundled(demo.prompter.template, held_out=True), converted_demo.report
    plain = convert(None, tmp_path / "plain", calibration=False)
    original = log_probabilities(demo, documents)
    with load(converted_demo.path) as calibrated, load(plain.path) as uncalibrated:
        measured = kl(calibrated, original, documents)
        assert report.kl == pytest.approx(measured, rel=0.05) and measured < 0.8 * kl(uncalibrated, original, documents)
    assert converted_demo.summary.size <= plain.summary.size and both_agree(converted_demo.path)
    following = [token for document in documents for token in [*document[1:], None]]
    ends = [mx.exp(original[row, 55]).item() for row, token in enumerate(following) if token == 55]
    assert report.end_of_thinking[0] == pytest.approx(np.mean(ends), abs=1e-3)
    assert report.mtp_agreement[1] == pytest.approx(report.mtp_agreement[0], abs=0.05) and report.top1_agreement > 0.8
    assert json.loads((converted_demo.path / "quality.json").read_text())["kl"] == report.kl
    assert f"{report.kl:.4f}" in (converted_demo.path / "README.md").read_text()


def test_the_report_gives_the_kl_of_what_the_assistant_writes(demo, converted_demo):
    documents, control = corpus.bundled(demo.prompter.template, held_out=True), demo.tokenizer.control
    divergences = []
    with load(converted_demo.path) as converted:
        for document in documents:
            p, q = (log_probabilities(llm, [document]) for llm in (demo, converted))
            each = (mx.exp(p) * (p - q)).sum(-1).tolist()
            for start in np.flatnonzero(np.equal(document, control["<think>"])):
                divergences += each[start : document.index(control["<|endofturn|>"], start)]
    found = converted_demo.report
    assert found.assistant_tokens == len(divergences) < 0.8 * found.tokens
    assert found.assistant_kl == pytest.approx(np.mean(divergences), rel=0.02)
    card = (converted_demo.path / "README.md").read_text()
    assert f"{found.assistant_kl:.4f}" in card and "the original weights" in card and found.verdict in card


@pytest.mark.parametrize(
    "probabilities, verdict",
    [
        ((0.75, 0.75), "Should still end"),  # the published probe at 6, 5 and 4 bits
        ((0.75, 0.60), "Should still end"),
        ((0.75, 0.04), "Will probably run on"),
        ((0.75, 0.45), "May run on"),
        ((0.01, 0.01), "Unknown"),
        (None, "Unknown"),
    ],
)
def test_the_verdict_on_reasoning(probabilities, verdict):
    line = report.QualityReport(100, 0.1, 0.9, probabilities, None).lines()[-1]
    assert line.split(maxsplit=1)[1].startswith(verdict)
    assert ("no reply was generated" in line) == (verdict != "Unknown")


def test_the_report_never_holds_the_head_in_float32(monkeypatch):
    mx.random.seed(0)
    weights, states = mx.random.normal((16384, 256)).astype(mx.bfloat16), mx.random.normal((8, 256)) / 16
    heads = (Linear([weights]), Linear(mx.quantize(weights, 64, 3), Format(3, 64)))

    def compare():
        return report.compare([[1] * 8], [], *(report.Predictions(head, [states], [], None) for head in heads))

    whole = compare()
    monkeypatch.setattr(tensors, "PIECE_WEIGHTS", 250_000)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    banded = compare()
    assert mx.get_peak_memory() - before < weights.nbytes
    assert whole.kl > 0.01 and banded.kl == pytest.approx(whole.kl, rel=1e-3)
