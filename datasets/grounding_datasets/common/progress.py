"""Long loops: progress bars on standard error, and spreading work over cores."""

import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

from grounding_datasets.common.process import take_over_process

T = TypeVar("T")


def bar(description: str, iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar with the time left. It shows when the `grounding` logger is at INFO, and redraws rarely in a log file."""
    pause = 0.5 if sys.stderr.isatty() else 30
    shown = logging.getLogger("grounding").isEnabledFor(logging.INFO)
    return tqdm(iterable, description, leave=False, mininterval=pause, delay=pause, disable=not shown, **options)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def core_count() -> int:
    import joblib

    return joblib.cpu_count()  # Unlike os.cpu_count, it respects affinity and container quotas.


def launched_rank() -> tuple[int, int]:
    """This process's number among those that torchrun started, and their count."""
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "LOCAL_RANK" in os.environ else (0, 1)


def in_processes(function: Callable[..., T], jobs: Sequence[tuple[Any, ...]], workers: int) -> Iterator[T]:
    """`function(*job)` for each job, in order. Callers need no `__main__` guard."""
    if min(workers, len(jobs)) <= 1:
        return (function(*job) for job in jobs)
    import joblib

    # joblib replaces a worker whose memory has grown, as it does on importing torch. No work is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    parallel = joblib.Parallel(min(workers, len(jobs)), return_as="generator", batch_size=1)
    context = os.getpid(), os.getcwd(), {name: value for name, value in os.environ.items() if "GROUNDING" in name}
    return parallel(joblib.delayed(_in_worker)(function, job, *context) for job in jobs)


def _in_worker(function: Callable[..., T], job: tuple[Any, ...], parent: int, folder: str, env: dict[str, str]) -> T:
    if os.getpid() != parent:
        # Workers are reused, so they may date from before the caller changed these.
        os.chdir(folder)
        os.environ.update(env)
        _exit_with_parent()
        take_over_process()
    return function(*job)


@cache
def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would keep its run locked."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
