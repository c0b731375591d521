"""Runs that are killed, stopped, doubled or out of disk."""

import multiprocessing
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

import grounding
from grounding.run_folder import read_metrics, sole_writer
from grounding.study.workers import worker_devices
from grounding.training import loop
from helpers import DROPOUT, ONE_TASK, as_options, stored

# Wide, so that writing a checkpoint takes long enough to be hit.
KILLED = ONE_TASK | DROPOUT | {"train.steps": 45, "train.checkpoint_every": 2, "train.log_every": 1}
KILLED |= {"train.threads": 1, "train.batch_size": 8, "model.text.config.n_inner": 8192}


def wait_for(condition, running):
    deadline = time.monotonic() + 120
    while not condition():
        assert running() and time.monotonic() < deadline
        time.sleep(0.001)


def last_step(run):
    return max((row["step"] for row in read_metrics(run)), default=0)


def test_ten_kills_change_no_bit(tmp_path):
    grounding.train(None, out=tmp_path / "whole", overrides=KILLED)
    run, rng, during_a_write = tmp_path / "killed", random.Random(0), 0
    starter = multiprocessing.get_context("forkserver")  # It imports torch once for all ten.
    starter.set_forkserver_preload(["grounding.study.run", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo"])
    for kill in range(10):
        reached = last_step(run)
        process = starter.Process(target=grounding.train, args=(None,), kwargs={"out": run, "overrides": KILLED})
        process.start()
        wait_for(lambda reached=reached: last_step(run) > reached, process.is_alive)
        if kill % 2:
            wait_for(lambda: any(run.glob(".checkpoint*.partial")), process.is_alive)
        time.sleep(rng.uniform(0, 0.003 if kill % 2 else 0.04))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_write += any(run.glob(".checkpoint*.partial"))
    grounding.train(None, out=run, overrides=KILLED)
    assert during_a_write >= 2 and stored(run) == stored(tmp_path / "whole")
    assert [row["loss"] for row in read_metrics(run)] == [row["loss"] for row in read_metrics(tmp_path / "whole")]
    assert {path.name for path in run.iterdir()} == {path.name for path in (tmp_path / "whole").iterdir()}


@pytest.mark.parametrize(("steps", "unwritten"), [(7, "checkpoint.safetensors"), (4, "model")])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(tmp_path, cli, monkeypatch, steps, unwritten):
    overrides = ONE_TASK | {"train.checkpoint_every": 2, "train.steps": steps}
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)
    save, limits, saved = loop.save_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE), []

    def save_then_fill(path, *others):
        save(path, *others)
        saved.append(path.read_bytes())
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Longer writes now fail partway.

    command = ["train", "world", "--out", tmp_path / "run", *as_options(overrides)]
    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_checkpoint", save_then_fill)
        try:
            status, _, error = cli(*command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and f"Cannot write {tmp_path / 'run' / unwritten}" in error and "free some space" in error
    assert [(tmp_path / "run/checkpoint.safetensors").read_bytes()] == saved
    assert cli(*command)[0] == 0 and stored(tmp_path / "run") == stored(tmp_path / "whole")


def test_a_second_writer_is_refused(tmp_path):
    with sole_writer(tmp_path), pytest.raises(grounding.GroundingError, match="Another process is writing"):
        grounding.train(None, out=tmp_path, overrides=ONE_TASK)


def test_sigterm_to_a_study_saves_every_run_in_progress(tmp_path):
    overrides = ONE_TASK | {"train.steps": 10**6, "train.checkpoint_every": 10**6, "train.threads": 1}
    overrides |= {"arms": ["text", "grounded"], "seeds": [0]}
    runs = [tmp_path / "runs" / arm / "0" for arm in overrides["arms"]]
    runs = runs[: len(worker_devices(grounding.load_config(overrides=overrides)))]
    command = [sys.executable, "-m", "grounding", "run", "--out", tmp_path, *as_options(overrides)]
    study = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: all(map(last_step, runs)), lambda: study.poll() is None)
    finally:
        study.terminate()
    error = study.communicate(timeout=60)[1]
    assert study.returncode == 128 + signal.SIGTERM and "Traceback" not in error
    assert error.count("Stopped and saved") == len(runs) and all(
        (run / "checkpoint.safetensors").exists() for run in runs
    )


@pytest.mark.parametrize(
    ("cores", "gpus", "settings", "expected"),
    [
        (2, 0, {}, ["cpu"]),
        (32, 0, {}, ["cpu"] * 4),
        (4, 0, {"train.threads": 2}, ["cpu"] * 2),
        (4, 2, {}, ["cuda:0", "cuda:1"]),
        (4, 2, {"train.threads": 1}, ["cuda:0", "cuda:1"] * 2),
        (32, 2, {"device": "cuda:1"}, ["cuda:1"]),
    ],
)
def test_runs_are_spread_over_what_the_machine_has(monkeypatch, cores, gpus, settings, expected):
    monkeypatch.setattr("grounding.study.workers.core_count", lambda: cores)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert worker_devices(grounding.load_config(overrides={"train.threads": None} | settings)) == expected
