"""Times our scorer beside lm-evaluation-harness, both in fp32, and compares every log-probability.

    GROUNDING_DATA=... python benchmarks/scoring.py openai-community/gpt2 --tasks piqa:200 prost:2000

Three ways are timed, each in a process of its own: our built-in task, the harness's task through our scorer (the
bridge), and the harness alone, at its best batch size. Times leave out imports and loading the model and the data,
except that the bridge's include loading the data, which is when it builds its requests.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from harness import SHARED_TASKS, Harness, write_task_files

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def _peak_gb(device: str) -> float:
    import torch

    cuda = device.startswith("cuda")
    return torch.cuda.max_memory_allocated() / 1e9 if cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_ours(model: str, device: str, tasks: dict[str, int | None], clock: str) -> dict:
    from grounding.inference.evaluation import OpenModel
    from grounding_eval.grading import grade
    from grounding_eval.tasks import load_tasks

    scorer, results = OpenModel(model, device).scorer, {}
    grade(load_tasks(["piqa"], 2)[0], scorer)  # Warms up.
    for name, limit in tasks.items():
        (task,) = load_tasks([f"{name}:first{limit}" if limit else name])
        start = CLOCKS[clock]()
        rows, summary = grade(task, scorer)
        seconds = CLOCKS[clock]() - start
        logprobs = {row["item"]: row["logprobs"] for row in rows}
        results[name] = {"seconds": seconds, "metrics": summary, "logprobs": logprobs, "peak_gb": _peak_gb(device)}
    return results


def run_bridge(model: str, device: str, tasks: dict[str, int | None], clock: str) -> dict:
    from grounding.inference.evaluation import OpenModel
    from grounding_eval.grading import grade_all
    from grounding_eval.tasks import load_tasks

    scorer = OpenModel(model, device).scorer

    def timed(name: str, limit: int | None) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            files = write_task_files(name, limit, Path(folder))
            start = CLOCKS[clock]()
            summaries = [summary for _, _, summary in grade_all(load_tasks(files), scorer)]
            return {"seconds": CLOCKS[clock]() - start, "summaries": summaries}

    timed("piqa", 2)
    return {name: timed(name, limit) for name, limit in tasks.items()}


def run_harness(model: str, device: str, tasks: dict[str, int | None], clock: str, batch_size: int) -> dict:
    harness, results = Harness(model, device), {}
    harness.score("piqa", harness.load("piqa", 2), 1)
    for name, limit in tasks.items():
        loaded = harness.load(name, limit)
        start = CLOCKS[clock]()
        # Its windows fill a pass by themselves, and more at once would exhaust the memory.
        result = harness.score(name, loaded, 1 if name == "wikitext2" else batch_size)
        results[name] = result | {"seconds": CLOCKS[clock]() - start, "peak_gb": _peak_gb(device)}
    return results


def in_new_process(function, *arguments) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tasks", nargs="+", default=list(SHARED_TASKS), help="NAME, or NAME:N for the first N items")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[4, 16, 64])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine, with one thread")
    parser.add_argument("--json", type=Path, help="also save the table here")
    options = parser.parse_args()
    tasks = {name: int(limit) if limit else None for name, _, limit in (task.partition(":") for task in options.tasks)}

    ours, theirs = in_new_process(run_ours, options.model, options.device, tasks, options.clock), {}
    bridge = in_new_process(run_bridge, options.model, options.device, tasks, options.clock)
    for size in options.batch_sizes:
        batched = {name: limit for name, limit in tasks.items() if name != "wikitext2" or not theirs}
        if batched:
            theirs[size] = in_new_process(run_harness, options.model, options.device, batched, options.clock, size)
    table = []
    for name, measured in ours.items():
        times = {size: round(run[name]["seconds"], 2) for size, run in theirs.items() if name in run}
        best = theirs[min(times, key=times.get)][name]
        bridged = bridge[name]["summaries"]
        assert measured["logprobs"].keys() == best["logprobs"].keys()
        gaps = [
            abs(a - b)
            for item, row in measured["logprobs"].items()
            for a, b in zip(row, best["logprobs"][item], strict=True)
        ]
        table.append(
            {
                "task": name,
                "items": len(measured["logprobs"]),
                "seconds": round(measured["seconds"], 2),
                "harness_seconds_by_batch_size": times,
                "speedup": round(best["seconds"] / measured["seconds"], 2),
                "bridge_seconds": round(bridge[name]["seconds"], 2),
                "bridge_speedup": round(best["seconds"] / bridge[name]["seconds"], 2),
                "largest_logprob_gap": float(f"{max(gaps):.2g}"),
                "metrics_ours_bridge_harness": {
                    key: [round(each, 5) for each in (measured["metrics"][key], fmean(s[key] for s in bridged), value)]
                    for key, value in best["metrics"].items()
                },
                "peak_gb_so_far": [round(measured["peak_gb"], 2), round(best["peak_gb"], 2)],
            }
        )
        print(json.dumps(table[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
