"""Times every command, and its Python function, on a small input and on one ten times as large.

    GROUNDING_DATA=... python benchmarks/commands.py WORK

The inputs are Flickr8k's dev photos with their captions, ARC-Easy and the planted world. A command's time includes
starting Python, and its memory is the largest process's peak. The function is called with the libraries imported.
Each has a cache of its own.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

LM = "distilbert/distilgpt2"
WARM_UP = "import grounding as g, transformers as t; [getattr(g, n) for n in g.__all__]; t.GPT2Model, t.Dinov2Model"
OPTIONS = {"tasks": "task", "choices": "choice", "classes": "class", "overrides": "set"}


def write_inputs(folder: Path, scale: int) -> None:
    source = Path(os.environ["GROUNDING_DATA"]) / "photos/flickr8k"
    names = set((source / "Flickr_8k.devImages.txt").read_text().split()[: 30 * scale])
    (folder / "photos").mkdir(parents=True)
    for name in names:
        shutil.copy(source / "images" / name, folder / "photos")
    lines = (line.split("\t") for line in (source / "Flickr8k.token.txt").read_text().splitlines())
    rows = [(f"photos/{key[:-2]}", caption) for key, caption in lines if key[:-2] in names]
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    config = {"data": {"train": "shards"}, "model": {"vision": {"name": "facebook/dinov2-small", "image_size": 112}}}
    config |= {"train": {"steps": 2 * scale, "batch_size": 16}, "eval": {"tasks": ["arc_easy:8"]}}
    (folder / "photos.yaml").write_text(json.dumps(config))


def cases(scale: int) -> list[tuple[str, str, str, list, dict]]:
    """The command, its input in words, its function, and their arguments."""
    photos, items = f"{30 * scale} photos", f"{30 * scale} items"
    world = [f"world.nouns={24 * scale}", f"train.steps={10 * scale}", "seeds=[0,1]"]
    nouns, choices = f"{24 * scale} nouns", [f"number {n}" for n in range(4 * scale)]
    sides = {"arm": ["study/runs/grounded/0"], "control": ["study/runs/text/0"]}
    return [
        ("pack", photos, "pack", ["captions.csv"], {"out": "shards"}),
        ("check", photos, "check", ["shards"], {}),
        ("train", f"{photos}, {2 * scale} steps", "train", ["photos.yaml"], {"out": "run"}),
        ("run --plan", nouns, "plan", [], {"overrides": world}),
        ("run", f"{nouns}, 6 runs of {10 * scale} steps", "run_study", [], {"out": "study", "overrides": world}),
        ("report", nouns, "report", ["study"], {}),
        ("compare", nouns, "compare", [], sides),
        ("ablate", nouns, "ablate", ["study"], {"out": "ablation"}),
        ("eval", items, "evaluate", [LM], {"tasks": [f"arc_easy:{30 * scale}"], "out": "scores"}),
        ("ask", f"{len(choices)} choices", "ask", ["run"], {"question": "It is", "choices": choices}),
        ("export", "distilgpt2", "export", ["run"], {"out": "exported"}),
        ("retrieval", photos, "retrieval", ["run", "shards"], {}),
        ("index", photos, "index", ["run", "photos"], {"out": "index"}),
        ("search", photos, "search", ["index", "a dog"], {}),
        ("classify", photos, "classify", ["run", "photos"], {"classes": ["dog", "child"]}),
        ("caption", photos, "caption", ["run", "photos"], {"max_tokens": 16}),
        ("tasks", "", "list_tasks", [], {}),
        ("config", "", "shipped_config", ["world"], {}),
    ]


def environment(folder: Path) -> dict:
    return {"cwd": folder, "env": os.environ | {"GROUNDING_CACHE": str(folder / "cache")}}


def time_command(folder: Path, command: str, arguments: list, options: dict) -> tuple[float, float]:
    words = [*command.split(), *arguments]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            words += [f"--{OPTIONS.get(name, name).replace('_', '-')}", str(value)]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "grounding", *words], stdout=subprocess.DEVNULL, **environment(folder)
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"grounding {command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def time_functions(folder: Path, chosen: list) -> list[float]:
    calls = [f"g.{function}(*{arguments!r}, **{options!r})" for _, _, function, arguments, options in chosen]
    timed = "timeit.timeit(call, 'import gc; gc.enable()', number=1, globals=globals())"
    script = f"{WARM_UP}; import timeit; print([{timed} for call in {calls!r}])"
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True, **environment(folder))
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    work, columns = parser.parse_args().work.absolute(), []
    for scale in (1, 10):
        by_command, by_function = work / f"commands-{scale}", work / f"functions-{scale}"
        for folder in (by_command, by_function):
            write_inputs(folder, scale)
        commands = [time_command(by_command, command, *given) for command, _, _, *given in cases(scale)]
        both = zip(commands, time_functions(by_function, cases(scale)), strict=True)
        columns.append([f"{seconds:.1f} | {function:.2f} | {memory:.2f}" for (seconds, memory), function in both])
    for (command, size, *_), small, large in zip(cases(1), *columns, strict=True):
        print(f"| `{command}` | {size} | {small} | {large} |")


if __name__ == "__main__":
    main()
