"""The figures of drafter training.

python -m tools.measure.drafter collect MODEL STATES --minutes 60    keeps the states that train-drafter deletes
python -m tools.measure.drafter train MODEL STATES [--share 0.25] [--depth 1] [--output FILE]
python -m tools.measure.drafter check MODEL STATES DRAFTER           its window, shortlist and confidence
python -m tools.measure.drafter step                                 one step at K-EXAONE's width: 15 GiB
"""

import argparse
import resource
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

import exaone_mlx
from exaone_mlx.checkpoint.files import Folder
from exaone_mlx.checkpoint.loader import weight_bytes
from exaone_mlx.config import Config
from exaone_mlx.engine.sampling import noise_keys, noise_origin, sample
from exaone_mlx.engine.speculate.draft_head import DraftHead
from exaone_mlx.machine import memory
from exaone_mlx.machine.plan import DRAFT_VOCABULARY
from exaone_mlx.model.synthetic import REAL_WIDTH, RandomWeights, raw_config
from exaone_mlx.runtime.startup import Settings
from exaone_mlx.support.units import format_bytes
from exaone_mlx.training import layer, run
from exaone_mlx.training.acceptance import Judge
from exaone_mlx.training.collect import Collector
from exaone_mlx.training.layer import Subject
from exaone_mlx.training.prompts import bundled_tasks
from exaone_mlx.training.trainer import BATCH_CHAINS, FINE_TUNING, FROM_SCRATCH, Part, Teacher, Trainer, parts_of
from exaone_mlx.training.unroll import CONTEXT_ROWS, DEPTH, PIECE_ROWS, unroll
from exaone_mlx.training.workspace import STATE_TYPE, Example, Examples

SHORTLIST = 4096  # about as many tokens as are likely somewhere in a batch of real text


def collect(args: argparse.Namespace) -> None:
    args.states.mkdir(exist_ok=True)
    end = time.monotonic() + 60 * args.minutes
    with exaone_mlx.load(args.model, prompt_cache_bytes=0) as llm:
        collector = Collector(llm, Examples(args.states))
        collector.run(bundled_tasks(), run.MAX_STATE_BYTES, lambda: time.monotonic() > end)
    print(collector.tokens, "tokens")


def train(args: argparse.Namespace) -> None:
    """All of the recipe's epochs. It keeps the last layer and not the best, so the held-out text decides nothing."""
    subject, examples = Subject(Folder(args.model), Settings()), Examples(args.states)
    teacher = Teacher(*subject.tables(), examples)
    parts = list(parts_of(examples.training[: round(args.share * len(examples.training))]))
    recipe = replace(FINE_TUNING if subject.has_layer else FROM_SCRATCH, depth=args.depth)
    trainer = Trainer(subject.config, subject.starting_parameters(), teacher, parts, recipe)
    while trainer.share_done < 1:
        trainer.step(trainer.share_done)
    tokens = sum(part.chains for part in parts)
    print(f"{tokens} tokens, {trainer.steps} steps of depth {args.depth}, {time.process_time():.0f} CPU seconds")
    if args.output:
        subject.write(trainer.parameters, args.output)

    judge = Judge(teacher, list(parts_of(examples.held_out)), subject.sampling, subject.config.mtp.window)
    for name, acceptance in judge.by_group(layer.build(subject.config, trainer.parameters)).items():
        print(f"{name:<14}{acceptance.drafted[0]:>6} tokens", *(f"{rate:.3f}" for rate in acceptance.rates))


class Conversation:
    """All that the shortlist asks of a sequence."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens


def check(args: argparse.Namespace) -> None:
    """First drafts on the held-out replies."""
    subject, examples = Subject(Folder(args.model), Settings(drafter=args.drafter)), Examples(args.states)
    embedding, head = (table.map(lambda array: array.astype(mx.float32)) for table in subject.tables())
    teacher = Teacher(embedding, head, examples)
    mtp = layer.build(subject.config, subject.starting_parameters())
    shortlist_size = int(teacher.vocab_size * DRAFT_VOCABULARY / REAL_WIDTH["vocab_size"])
    hits, confidences = defaultdict(list), []
    for part in parts_of(examples.held_out):
        piece = teacher.piece(part)
        tokens = examples.read(part.example, slice(None))[0].tolist()
        drafted = range(part.first + 2, min(part.first + 2 + part.chains, len(tokens)))
        keys = noise_keys([noise_origin(part.example.seed) + part.example.position + row for row in drafted])
        outputs = {f"window {window}": unroll(mtp, [piece], window, 1)[0] for window in (None, 16, 128)}
        outputs["as trained"] = unroll(mtp, [piece], subject.config.mtp.window, 1)[0]
        logits = {name: head(output[: len(drafted)]) for name, output in outputs.items()}

        draft_head, conversation, listed = DraftHead(head, shortlist_size), Conversation([]), []
        for chain, row in enumerate(drafted):
            conversation.tokens = tokens[: row - 1]
            draft_head.observe(conversation, piece.states, piece.context + chain)
            draft_head.follow([conversation])
            listed.append(draft_head(outputs["as trained"][chain : chain + 1]))
            mx.eval(listed[-1])
        logits["shortlist"] = mx.concatenate(listed)

        for name, rows in logits.items():
            drafts, confidence = sample(rows, keys, subject.sampling)
            hits[name] += (np.array(drafts) == tokens[drafted.start : drafted.stop]).tolist()
            if name == "as trained":
                confidences += confidence.tolist()
    for name, outcomes in hits.items():
        print(f"{name:<14}{np.mean(outcomes):.3f} of {len(outcomes)}")
    quarters = np.minimum(np.array(confidences) * 4, 3).astype(int)
    for quarter in range(4):
        outcomes = np.array(hits["as trained"])[quarters == quarter]
        print(f"confidence from {quarter / 4:.2f}: {outcomes.mean():.3f} of {len(outcomes)}")


class RandomTeacher(Teacher):
    """Finding the likely tokens is one pass through the head, which a CPU would take minutes over."""

    def likely_tokens(self, part: Part, piece: object) -> np.ndarray:
        return np.arange(SHORTLIST)


def step(args: argparse.Namespace) -> None:
    """The largest batch that there can be, with the longest contexts."""
    config, rng = Config.parse(raw_config({})), np.random.default_rng(0)
    weights = RandomWeights(mx.bfloat16)
    tables = [weights.linear(path, config.vocab_size, config.hidden_size) for path in ("model.embed_tokens", "lm_head")]
    with tempfile.TemporaryDirectory() as folder, memory.few_freed_buffers():
        rows = CONTEXT_ROWS + PIECE_ROWS + DEPTH
        example = Example(0, rows, CONTEXT_ROWS, position=0, seed=0, held_out=False, language="", thinking=False)
        examples = Examples(Path(folder))
        states = rng.normal(size=(rows, config.hidden_size)).astype(STATE_TYPE)
        examples.add(example, rng.integers(config.vocab_size, size=rows).tolist(), states)
        sizes = (PIECE_ROWS, PIECE_ROWS, BATCH_CHAINS - 1 - PIECE_ROWS)
        parts = [Part(example, CONTEXT_ROWS, chains) for chains in sizes]
        teacher = RandomTeacher(*tables, examples)
        trainer = Trainer(config, layer.new_parameters(config, weights), teacher, parts, FINE_TUNING)
        trainer.schedule = [parts]
        mx.eval(trainer.state(), [table.parameters() for table in tables])
        started = time.process_time()
        trainer.step(0)
        seconds = time.process_time() - started
    planned = run.memory_bytes(config, sum(map(weight_bytes, tables)))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{sum(sizes)} tokens in {seconds:.0f} CPU seconds; MLX's peak {format_bytes(mx.get_peak_memory())}")
    print(f"planned {format_bytes(planned)}; ru_maxrss {resident}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function in (collect, train, check, step):
        command = commands.add_parser(function.__name__)
        command.set_defaults(run=function)
        if function is not step:
            command.add_argument("model", type=Path)
            command.add_argument("states", type=Path)
    commands.choices["collect"].add_argument("--minutes", type=float, default=60)
    commands.choices["train"].add_argument("--share", type=float, default=1.0, help="of the training examples")
    commands.choices["train"].add_argument("--depth", type=int, default=DEPTH)
    commands.choices["train"].add_argument("--output", type=Path)
    commands.choices["check"].add_argument("drafter", type=Path)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
