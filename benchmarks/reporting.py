"""Times `grounding report` on 4 arms x 5 seeds of the whole suite.

It copies the records of a finished study, and fills in random scores for every built-in task.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import grounding
from grounding.config.schema import STANDARD_ARMS
from grounding_datasets.common.files import write_json, write_jsonl
from grounding_eval.grading import grade
from grounding_eval.leaks import LeakAudit
from grounding_eval.questions import Score
from grounding_eval.scores import question_texts, read_summary, write_scores
from grounding_eval.tasks import load_tasks


class RandomScorer:
    rng = np.random.default_rng(0)

    def score(self, requests):
        return [Score(value, value > -1, False) for value in (-self.rng.exponential(3, len(requests))).tolist()]

    def word_vectors(self, words):
        return self.rng.normal(size=(len(words), 8))


def build(source: Path, study: Path) -> int:
    audit = LeakAudit(load_tasks(["all"]))
    audit.read("".join(q.requests[q.label]) for task in audit.tasks for q in task.questions[::40] if q.objects)
    tasks, template = audit.tasks_with_subsets(), next((source / "runs/grounded").iterdir())
    arms = {name: arm.model_dump() | {"trained": True} for name, arm in STANDARD_ARMS.items()}
    arms["grounded"]["controls"].append("base")
    overrides = {"seeds": list(range(5)), "arms": arms, "verdict": {"primary": "piqa"}}
    config = grounding.load_config(source / "config.yaml", overrides)
    (study / "config.yaml").write_text(config.to_yaml())
    write_json(study / "inputs.json", json.loads((source / "inputs.json").read_text()) | {"leaks": audit.findings()})
    write_jsonl(study / "questions.jsonl", question_texts(tasks))
    for arm in arms:
        graded = {task.name: grade(task, RandomScorer()) for task in tasks}
        rows = [row for task_rows, _ in graded.values() for row in task_rows]
        summary = read_summary(template) | {"tasks": {name: figures for name, (_, figures) in graded.items()}}
        for seed in range(5):
            run = shutil.copytree(
                template, study / f"runs/{arm}/{seed}", ignore=shutil.ignore_patterns("*.safetensors")
            )
            (run / "config.yaml").write_text(config.for_run(arm, seed).to_yaml())
            for number in RandomScorer.rng.integers(len(rows), size=len(rows) // 10):
                if rows[number]["correct"] is not None:
                    rows[number]["correct"] = not rows[number]["correct"]
            write_scores(run, rows, summary)
    return len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="any finished study, such as the one that `make demo` leaves")
    parser.add_argument("--keep", type=Path, help="build it here, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        study = options.keep or Path(scratch)
        study.mkdir(exist_ok=True)
        rows = build(options.study, study)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "grounding", "report", study], check=True, stdout=subprocess.DEVNULL)
        size = (study / "report.html").stat().st_size / 1e6
        print(f"20 runs of {rows:,} rows: {time.perf_counter() - start:.1f} s; report.html is {size:.1f} MB")


if __name__ == "__main__":
    main()
