"""Runs lm-evaluation-harness on the local task files, under its own task definitions."""

import gzip
import json
import os
import re
import tempfile
from pathlib import Path

BLIMP = sorted(
    [
        *("anaphor_gender_agreement", "animate_subject_trans", "causative", "determiner_noun_agreement_1"),
        *("irregular_past_participle_verbs", "npi_present_1", "regular_plural_subject_verb_agreement_1"),
        "wh_questions_object_gap",
    ]
)
# Our name for each shared task, and the harness's definitions of it.
SHARED_TASKS = {
    "piqa": ["piqa/piqa.yaml"],
    "prost": ["prost/corypaik_prost.yaml"],
    "arc_easy": ["arc/arc_easy.yaml"],
    "winogrande": ["winogrande/default.yaml"],
    "lambada": ["lambada/lambada_openai.yaml"],
    "blimp": [f"blimp/{paradigm}.yaml" for paradigm in BLIMP],
    "wikitext2": ["wikitext/wikitext.yaml"],
}


def _documents(task: str, definition: str) -> list[dict]:
    text = Path(os.environ["GROUNDING_DATA"]) / "text"

    def lines(name: str) -> list[dict]:
        with (gzip.open if name.endswith(".gz") else open)(text / name, "rt", encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    if task == "piqa":
        return [
            item | {"label": label}
            for item, label in zip(lines("piqa/valid.jsonl"), lines("piqa/valid-labels.lst"), strict=True)
        ]
    if task == "wikitext2":
        pages = re.split(r"(?m)^(?= = [^=].* = $)", (text / "wikitext2/wiki.test.raw").read_text(encoding="utf-8"))
        return [{"page": page} for page in pages if page.strip()]
    files = {"prost": "prost/default.jsonl.gz", "arc_easy": "arc_easy/test.jsonl", "winogrande": "winogrande/dev.jsonl"}
    files |= {"lambada": "lambada/lambada_test.jsonl", "blimp": definition.replace(".yaml", ".jsonl")}
    return lines(files[task])


def write_task_files(task: str, limit: int | None, folder: Path) -> list[str]:
    """YAML files with the harness's own definitions, redirected to the first `limit` local items."""
    import lm_eval.tasks

    names = []
    for definition in SHARED_TASKS[task]:
        names.append(name := Path(definition).stem)
        documents = _documents(task, definition)[: limit and limit // len(SHARED_TASKS[task])]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
        local = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder)}
        config = {"include": str(Path(lm_eval.tasks.__file__).parent / definition), "task": name, "tag": []}
        config |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": local}
        config |= {"test_split": "test", "training_split": None, "validation_split": None}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return [str(folder / f"{name}.yaml") for name in names]


class Harness:
    def __init__(self, model: str, device: str = "cpu") -> None:
        from lm_eval.models.huggingface import HFLM

        self.lm = HFLM(model, dtype="float32", device=device)
        if self.lm.backend == "seq2seq":
            # Under transformers 5 the harness ties FLAN-T5's output layer to its embeddings, and it then scores chance.
            self.lm._model = self.lm.AUTO_MODEL_CLASS.from_pretrained(model, dtype="float32").to(device).eval()
        self.folder = tempfile.TemporaryDirectory()

    def load(self, task: str, limit: int | None) -> dict:
        """The harness's task objects for the first `limit` items."""
        import lm_eval.tasks

        files = write_task_files(task, limit, Path(tempfile.mkdtemp(dir=self.folder.name)))
        return lm_eval.tasks.TaskManager(include_defaults=False).load(files)

    def score(self, task: str, loaded: dict, batch_size: int) -> dict:
        """The harness's metrics, and its log-probabilities by our item names and in our order of choices."""
        import lm_eval

        self.lm.batch_size_per_gpu = batch_size
        result = lm_eval.evaluate(self.lm, loaded, bootstrap_iters=0)
        logprobs = {}
        for name, samples in result["samples"].items():
            for sample in samples:
                number = sample["doc_id"]
                values = [reply if task == "wikitext2" else reply[0] for reply in sample["filtered_resps"]]
                if task == "blimp":
                    logprobs[f"{name}/{number}"] = values[:: -1 if number % 2 else 1]
                else:
                    logprobs[str(number)] = values
        metrics = [
            {key.removesuffix(",none"): value for key, value in figures.items()}
            for figures in result["results"].values()
        ]
        names = [key for key in ("acc", "acc_norm", "word_perplexity", "bits_per_byte") if key in metrics[0]]
        return {
            "logprobs": logprobs,
            "metrics": {key: sum(figures[key] for figures in metrics) / len(metrics) for key in names},
        }
