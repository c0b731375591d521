"""What training reports as it goes: its speed, and the rows of `metrics.jsonl` and of any trackers."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from grounding.config.schema import Config
from grounding.model.batch import Step
from grounding.run_folder import METRICS, read_metrics
from grounding_datasets.common.files import digest, write_jsonl, write_text
from grounding_datasets.remote import without_secrets

Row = dict[str, float]


class FlopCounter(TorchDispatchMode):
    """Counts matrix products and convolutions with torch's formulas. Unlike torch's counter, it hooks no module."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = operation(*args, **kwargs or {}), operation.overloadpacket
        if formula := flop_registry.get(torch.ops.aten.addmm if kind == torch.ops.aten.addmm_ else kind):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        elif operation.name() == "mkldnn::_linear_pointwise":
            self.total += 2 * result.numel() * args[0].shape[-1]
        return result


class Speedometer:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.start, self.waited, self.steps, self.pairs = time.perf_counter(), 0.0, 0, 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def watching(self, steps: Iterable[Step]) -> Iterator[Step]:
        asked = time.perf_counter()
        for step in steps:
            self.waited += time.perf_counter() - asked
            self.steps, self.pairs = self.steps + 1, self.pairs + step.pairs
            yield step
            asked = time.perf_counter()

    def reading(self, step_flops: float) -> Row:
        return {
            "pairs_per_second": self.pairs / self.seconds,
            "data_wait_seconds": self.waited / self.steps,
            "flops_per_second": step_flops * self.steps / self.seconds,
        }


@contextmanager
def metrics_log(folder: Path, config: Config, step: int, is_main: bool) -> Iterator[Callable[[Row], None]]:
    """Gives a function that logs a row. Rows after `step` are from work that was lost, and are dropped."""
    if not is_main:
        yield lambda row: None
        return
    write_jsonl(folder / METRICS, [row for row in read_metrics(folder) if row["step"] <= step])
    with ExitStack() as stack:
        trackers = [stack.enter_context(_TRACKERS[name](folder, config, step)) for name in config.train.trackers]

        def log(row: Row) -> None:
            with (folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
            for track in trackers:
                track(row)

        yield log


@contextmanager
def _tensorboard(folder: Path, config: Config, step: int) -> Iterator[Callable[[Row], None]]:
    from torch.utils.tensorboard import SummaryWriter

    def track(row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) as writer:
        yield track


@contextmanager
def _wandb(folder: Path, config: Config, step: int) -> Iterator[Callable[[Row], None]]:
    import wandb
    import yaml

    identity = folder / "wandb-id.txt"  # so that a resumed run goes on in the same chart
    if not identity.exists():
        write_text(identity, digest(str(folder.resolve()), time.time_ns()))
    shown = yaml.safe_load(without_secrets(config.to_yaml()))
    with wandb.init(id=identity.read_text(), name=config.run_name, dir=folder, config=shown, resume="allow") as run:
        run.define_metric("*", step_metric="step")
        yield run.log


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
