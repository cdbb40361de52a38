"""lm-evaluation-harness on one multiple-choice task, through our server and through mlx-lm's backend.

    pip install 'lm_eval[api]'
    python -m tools.measure.lm_eval_harness --model FOLDER [--questions N] [--shots 0 5]

It fails if the two disagree, or if the server is not twice as fast. The time is that of the harness's
`loglikelihood` call, from text to scores; loading the model and building the task are left out.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import mlx.core as mx
import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from mlx_lm.evaluate import MLXLM

from exaone_mlx.bench.timing import server
from exaone_mlx.checkpoint.files import DEMO

TASK = "biggest_number"
TARGET_SPEEDUP = 2
PHRASINGS = ("{} is the biggest.", "It is {}.", "The biggest of them is {}.", "{}")


class Run(NamedTuple):
    seconds: float
    accuracy: float
    loglikelihoods: np.ndarray  # [questions, choices]


def question(rng: random.Random) -> dict[str, Any]:
    """The choices differ in length, so the harness, which sorts by length, sends them in different requests."""
    numbers = [number / 100 for number in rng.sample(range(100, 10000), len(PHRASINGS))]
    return {
        "question": f"Of {', '.join(map(str, numbers))}, which one is bigger than all of the others?",
        "choices": [phrasing.format(number) for phrasing, number in zip(PHRASINGS, numbers, strict=True)],
        "answer": numbers.index(max(numbers)),
    }


def write_task(folder: Path, questions: int, shots: int, seed: int) -> None:
    """Every question follows the same examples, as in MMLU."""
    rng, files = random.Random(seed), {}
    for split, count in (("dev", shots + 1), ("test", questions)):
        path = folder / f"{split}.jsonl"
        path.write_text("".join(json.dumps(question(rng)) + "\n" for _ in range(count)))
        files[split] = str(path)
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": shots,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))


def evaluate(backend: LM, folder: Path) -> Run:
    loglikelihood, seconds = backend.loglikelihood, []

    def timed(requests: list[Any]) -> Any:
        started = time.perf_counter()
        answers = loglikelihood(requests)
        seconds.append(time.perf_counter() - started)
        return answers

    backend.loglikelihood = timed
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(backend, tasks=[TASK], task_manager=tasks, bootstrap_iters=0)
    del backend.loglikelihood
    values = [[value for value, _ in sample["filtered_resps"]] for sample in results["samples"][TASK]]
    return Run(sum(seconds), results["results"][TASK]["acc,none"], np.array(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(DEMO), help="a folder that mlx-lm can load too")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 5])
    parser.add_argument("--batch-size", type=int, default=64, help="prompts in one request to the server")
    parser.add_argument("--tolerance", type=float, default=1e-2, help="of a log-likelihood; 16-bit types need more")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        # Each run has questions of its own, so that none finds an earlier one's in the server's cache.
        sizes = [(1, 0), *((args.questions, shots) for shots in args.shots)]  # the first only warms up
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in sizes]
        for seed, (folder, (questions, shots)) in enumerate(zip(folders, sizes, strict=True)):
            write_task(folder, questions, shots, seed)
        with server(["-m", "exaone_mlx", "serve", "--model", args.model]) as url:
            backend = LocalCompletionsAPI(
                f"{url}/v1/completions", "huggingface", model=args.model, batch_size=args.batch_size
            )
            _, *ours = [evaluate(backend, folder) for folder in folders]
        backend = MLXLM(args.model, use_chat_template=False, trust_remote_code=True)
        _, *theirs = [evaluate(backend, folder) for folder in folders]

    print(f"{args.questions} questions of {len(PHRASINGS)} choices, on {mx.default_device()}")
    passed = True
    for shots, our, their in zip(args.shots, ours, theirs, strict=True):
        difference = np.abs(our.loglikelihoods - their.loglikelihoods).max()
        speedup = their.seconds / our.seconds
        print(
            f"{shots}-shot: {our.seconds:.2f} s against mlx-lm's {their.seconds:.2f} s, {speedup:.2f}x; "
            f"accuracy {our.accuracy:.3f} and {their.accuracy:.3f}; log-likelihoods differ by up to {difference:.1e}"
        )
        passed = passed and difference <= args.tolerance and speedup >= TARGET_SPEEDUP
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
