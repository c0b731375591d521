"""`plan`: what a study will cost and what it could detect, from a rehearsal on a few samples."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grounding.config.files import ConfigLike, Overrides, load_config, sweep_points
from grounding.config.schema import WORLD, Config
from grounding.config.sections.data import Source
from grounding.data.image_cache import MOST_CACHED_PIXEL_BYTES, bytes_per_image
from grounding.data.preparation import Prepared, prepare, study_tasks
from grounding.data.sources import packer_for, plan_for, planted_world
from grounding.distributed import Distributed
from grounding.model import building
from grounding.run_folder import planned_runs
from grounding.study.workers import worker_devices
from grounding.training.checkpoints import weights_of
from grounding.training.loop import Trainer
from grounding_datasets import images
from grounding_datasets.locations import require_shards
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.shards import open_shards
from grounding_encoders.hardware import choose_device, cpu_threads, device_name, forked_generators
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval.grading import grade
from grounding_eval.questions import Scorer, Task
from grounding_eval.readouts import tuning
from grounding_eval.scoring import scorer_for
from grounding_eval.statistics import Clustering, Noise

_REHEARSED_SAMPLES = 64
_REHEARSED_STEPS = 3
_SEED_SD, _CLUSTER_SD, _CHANGED_SHARE = 0.01, 0.1, 0.2
ASSUMPTIONS = (
    f"Detectable effects assume that the difference between two arms varies by {100 * _SEED_SD:g} point between seeds "
    f"and {100 * _CLUSTER_SD:g} between clusters, and that they disagree on {_CHANGED_SHARE:.0%} of items. "
    "The report gives the measured ones."
)


def plan(config: ConfigLike = None, *, overrides: Overrides = ()) -> dict[str, Any]:
    """Estimate a study's cost and power, from one shard of each source and a few steps of each arm."""
    study = load_config(config, overrides)
    return _plan_sweep([_plan(point) for point in sweep_points(study)]) if study.sweep else _plan(study)


def _plan_sweep(plans: list[dict[str, Any]]) -> dict[str, Any]:
    """The power is the first point's."""
    totals = {key: sum(point[key] for point in plans) for key in ("seconds", "study_bytes", "cache_bytes")}
    runs = [f"{number}/{run}" for number, point in enumerate(plans) for run in point["runs"]]
    arms = [arm | {"arm": f"{number}/{arm['arm']}"} for number, point in enumerate(plans) for arm in point["arms"]]
    return plans[0] | totals | {"runs": runs, "arms": arms}


def _plan(study: Config) -> dict[str, Any]:
    tasks, device = study_tasks(study), choose_device(study.device)
    glimpses = {
        split: [_glimpse(study, source, split) for source in getattr(study.data, split)]
        for split in ("train", "validation", "test")
    }
    counts = {split: sum(count for count, _ in found) for split, found in glimpses.items()}
    later = study.say.steps * study.say.batch_size // 5 if study.say else 0  # Five sentences cost about one pair.
    later += study.instruct.steps * study.instruct.batch_size if study.instruct else 0
    with tempfile.TemporaryDirectory() as folder, cpu_threads(study.train.threads), forked_generators(device):
        write_shards((sample for _, samples in glimpses["train"] for sample in samples), Path(folder) / "shards")
        small: dict[str, Any] = {
            "train": [Source(path=f"{folder}/shards")],
            "validation": [],
            "test": [],
            "drop_stating": False,
        }
        small |= {"holdout": 0}
        rehearsal = study.model_copy(update={"data": study.data.model_copy(update=small), "say": None})
        prepared = prepare(rehearsal)
        timed = {arm: _rehearse(rehearsal.for_run(arm, 0), prepared, counts["test"] + later) for arm in study.arms}
        image_seconds, cache_bytes = _image_costs(study, prepared, sum(counts.values()), device)
    runs = planned_runs(study)
    at_once = min(len(runs), len(worker_devices(study)))
    arms: list[dict[str, Any]] = [
        {"arm": arm, "runs": sum(name == arm for name, _ in runs), **costs} for arm, costs in timed.items()
    ]
    checkpoints = 3 * at_once * max(arm["bytes_each"] for arm in arms)
    return {
        "runs": [f"{arm}/{seed}" for arm, seed in runs],
        "arms": arms,
        "device": device_name(device),
        "samples": counts["train"],
        "seconds": image_seconds + sum(arm["runs"] * arm["seconds_each"] for arm in arms) / at_once,
        "study_bytes": checkpoints + sum(arm["runs"] * arm["bytes_each"] for arm in arms),
        "cache_bytes": cache_bytes,
        "tasks": [_power(task, len(study.seeds)) for task in tasks if task.kind in ("choice", "pairs", "greedy")],
        "assumptions": ASSUMPTIONS,
    }


def _glimpse(config: Config, source: Source, split: str) -> tuple[int, list[Sample]]:
    """About how many samples a source has, and its first few."""
    samples: Iterator[Sample]
    if source.path == WORLD:
        world = planted_world(config)
        count, samples = world.noun_count * (world.images_per_noun if split == "train" else 1), world.samples(split)
    elif packer := packer_for(source):
        count, samples = sum(1 for _ in packer.pictures()), packer.samples()
    else:
        files = require_shards(plan_for(source).locations)
        (first,) = open_shards([files[0].location], source.caption_field, max_bad_share=1).shards
        count = len(first) * len(files)
        samples = (Sample(first.image(row), images.SUFFIXES[0], first.captions(row), "") for row in range(len(first)))
    return count, list(islice(samples, _REHEARSED_SAMPLES))


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _rehearse(config: Config, prepared: Prepared, more_pairs: int) -> dict[str, float]:
    tokenizer = load_tokenizer(prepared.tokenizer)
    model = building.build_model(config, tokenizer, prepared.image_width).to(choose_device(config.device))
    teacher = config.for_teacher()
    seconds = _rehearse(teacher, prepared, 0)["seconds_each"] if teacher else 0.0
    if config.arm.trained:
        trainer = Trainer(config, prepared, model, tokenizer, None, Distributed())
        model.train()

        def step(number: int) -> float:
            return _seconds(lambda: trainer.take_step(trainer.loader.step(number))["loss"].item())

        # The first step pays for setting up. Measuring a test image with its captions costs about as much as a pair.
        step_seconds = float(np.mean([step(number) for number in range(1 + _REHEARSED_STEPS)][1:]))
        seconds += step_seconds * (config.train.steps + more_pairs / config.train.batch_size)
    scorer = scorer_for(building.text_tower(config.model, tokenizer, 0).to(model.text.device), tokenizer)
    seconds += sum(_scoring_seconds(task, scorer) for task in prepared.tasks)
    return {"seconds_each": seconds, "bytes_each": sum(tensor.nbytes for tensor in weights_of(model).values())}


def _scoring_seconds(task: Task, scorer: Scorer) -> float:
    """From a few neighboring questions, because they share the most, as the whole task will."""
    middle, count = len(task.questions) // 2, 1 if task.kind == "perplexity" else 40
    few = Task(task.name, task.questions[middle : middle + count], task.kind)
    work = len(task.questions)
    if task.readout == "probe":  # It reads each object once.
        work = len({name for question in task.questions + task.train for name in question.objects})
    elif task.readout:  # Learning from a question costs about as much as answering three.
        work += 3 * task.folds * tuning.STEPS * tuning.BATCH_SIZE
    return _seconds(lambda: grade(few, scorer)) * work / len(few.questions)


def _image_costs(config: Config, prepared: Prepared, count: int, device: torch.device) -> tuple[float, float]:
    """The seconds and bytes that caching every image takes."""
    if not prepared.image_width:
        return 0, 0
    tower, frozen = building.vision_tower(config, 0).to(device), config.model.vision.mode == "frozen"
    few = prepared.train.pooled.spread(16)

    @torch.no_grad()
    def cache() -> object:
        pixels = replace(prepared.images, key=None).get(few)
        return tower(pixels.to(device)).cpu() if frozen else pixels

    size = count * bytes_per_image(tower, frozen)
    cached = frozen or size <= MOST_CACHED_PIXEL_BYTES
    return min(_seconds(cache), _seconds(cache)) * count / len(few), size * cached


def _power(task: Task, seeds: int) -> dict[str, Any]:
    clusters, partners = zip(*((q.cluster, q.partner or q.cluster) for q in task.questions), strict=True)
    clustering = Clustering(clusters, partners, bool(task.readout))
    items = len({question.cluster if task.kind == "pairs" else question.item for question in task.questions})
    residual = _CHANGED_SHARE / items / seeds
    between_clusters = _CLUSTER_SD**2 * clustering.concentration
    noise = Noise(
        _SEED_SD**2 / seeds + residual, between_clusters + residual, residual, seeds, clustering.effective_count
    )
    noise = noise if seeds > 1 else replace(noise, from_seeds=0, residual=0)
    detectable = noise.detectable if clustering.measurable and noise.detectable <= 1 else None
    count = len({question.item for question in task.questions})
    return {"task": task.name, "items": count, "clusters": clustering.count, "detectable": detectable}
