"""Spreads a study's runs over the cores or GPUs of this machine."""

import multiprocessing
import signal
from contextlib import suppress
from pathlib import Path

import torch

from grounding.config.schema import Config
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed
from grounding.run_folder import Taken, is_finished
from grounding.study.run import execute_run
from grounding.training.stopping import STOP_SIGNALS, deferred_stop, stop
from grounding_datasets.common.logs import log, log_to_stderr
from grounding_datasets.common.process import release_freed_memory
from grounding_datasets.common.progress import bar, core_count, in_processes
from grounding_encoders.hardware import choose_device

Run = tuple[Config, Path]
_USEFUL_THREADS = 8  # More gain less than another run does.


def worker_devices(config: Config) -> list[str]:
    """A device for each run that can go at once. Each process holds its own torch, so there are never very many."""
    device, threads = choose_device(config.device), config.train.threads
    fitting = max(1, core_count() // (threads or _USEFUL_THREADS))
    if device.type == "cpu":
        return ["cpu"] * min(8, fitting)
    several = device.type == "cuda" and device.index is None
    devices = [f"cuda:{number}" for number in range(torch.cuda.device_count())] if several else [str(device)]
    return devices * max(1, min(4, fitting // len(devices)) if threads else 1)


def make_runs(runs: list[Run], prepared: Prepared, ranks: Distributed, device: str) -> None:
    """Make the unfinished runs, several at once where there is room. Under torchrun, all ranks make each together."""
    missing = [(config, folder) for config, folder in runs if ranks.world_size > 1 or not is_finished(folder)]
    log.info("Runs to make: %d; finished already: %d", len(missing), len(runs) - len(missing))
    devices = worker_devices(runs[0][0])[: len(missing)] if ranks.world_size == 1 else []
    if len(devices) > 1:
        release_freed_memory()
        jobs = [(missing, prepared, name, max(1, core_count() // len(devices)), log.level) for name in devices]
        with deferred_stop(_stop_workers) as request:
            try:
                list(in_processes(_take_runs, jobs, len(jobs)))
            except Exception:
                if not request.signal:  # Otherwise it is a worker that was stopped while it started.
                    raise
        missing = [(config, folder) for config, folder in missing if not is_finished(folder)]
    for config, folder in bar("Runs", missing, unit="run"):
        execute_run(config, prepared, folder, ranks, device)


def _stop_workers() -> None:
    for worker in multiprocessing.active_children():
        worker.terminate()


def _take_runs(runs: list[Run], prepared: Prepared, device: str, threads: int, log_level: int) -> None:
    """A worker: makes every run whose lock it can get. When stopped it returns, for an error would kill the rest."""
    torch.set_num_threads(threads)
    log_to_stderr(log_level)
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, stop)
        for config, folder in runs:
            with suppress(Taken):
                if not is_finished(folder):
                    execute_run(config, prepared, folder, Distributed(), device, patience=0)
                    log.info("Finished %s", config.run_name)
    except (KeyboardInterrupt, SystemExit):
        pass
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
