"""Two real processes under torchrun, on loopback. Run as a script, this file is what each of them does."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import grounding
from grounding.data.image_cache import ImageCache
from grounding.distributed import join
from grounding.training.loop import Trainer
from helpers import COLOR, DROPOUT, ONE_TASK, SAY, as_options, pairs, read_rows, stored, tiny_model, write_tar
from test_gradients import SIGLIP, gradients, uneven_data

METHODS = ("ddp", "fsdp")
CASES = {"clip": {}, "siglip": SIGLIP, "accumulated": {"train.accumulate": 2}, "odd": {"train.batch_size": 7}}
CASES["by token"] = {"losses": {"token_contrastive": 0.3, "imagine": 1}}
SAYING = ONE_TASK | {
    "say": SAY | {"properties": {"color": COLOR | {"teachers": {"head": 1, "text": 1}}}},
    "arms": {"grounded": {"says": True}},
    "train.log_every": 1,
}
RUN = DROPOUT | {"train.steps": 5, "train.log_every": 1, "train.validate_every": 2, "train.threads": 1}
LAYOUTS = {"one shard": [12], "unequal shards": [3, 51], "many shards": [6] * 17}


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *map(str, arguments)]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, env=loopback)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def tuning(folder):
    """A frozen LM, with adapters and a change to its embeddings that reaches its limit."""
    overrides = json.loads((folder / "overrides.json").read_text()) | {"model.text": {"name": str(folder / "lm")}}
    overrides |= {"train.tune": ["embeddings", "adapters"], "train.embedding_lr": None, "train.change_lr": 100}
    return overrides | {"train.steps": 3, "model.word_projection.direct": True, "data.train": str(folder / "one shard")}


def each_rank(folder):
    ranks, overrides = join("cpu")[0], json.loads((folder / "overrides.json").read_text())
    for method in METHODS:
        settings = overrides | {"train.parallel": method}
        for case, changes in CASES.items():
            if found := gradients(settings | changes, ranks):
                save_file(found, folder / f"{method}-{case}.safetensors")
        grounding.train(None, out=folder / f"{method}-whole", overrides=settings | RUN)
        grounding.train(None, out=folder / f"{method}-said", overrides=SAYING | {"train.parallel": method})
        grounding.train(None, out=folder / f"{method}-tuned", overrides=tuning(folder) | {"train.parallel": method})

        def stopping(trainer, step, take_step=Trainer.take_step):
            if trainer.progress.step == 2 and ranks.rank == 1:
                signal.raise_signal(signal.SIGTERM)
            return take_step(trainer, step)

        for name in ("resumed", "stopped"):
            with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
                patch.setattr(Trainer, "take_step", stopping)
                grounding.train(None, out=folder / f"{method}-{name}", overrides=settings | RUN)
        grounding.train(None, out=folder / f"{method}-resumed", overrides=settings | RUN)

    for layout, sizes in LAYOUTS.items():
        data = {"data": {"train": str(folder / layout)}, "train.batch_size": 6}
        config, read = grounding.load_config(overrides=ONE_TASK | data).for_run("grounded", 0), []

        def note(store, images, get=ImageCache.get, read=read):
            read.extend(int(shard.captions(row)[0].split()[1]) for shard, row in images)
            return get(store, images)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ImageCache, "get", note)
            grounding.train(config, out=folder / f"{layout} run", overrides={"train.steps": sum(sizes) // 6})
        (folder / f"{layout}-{ranks.rank}.json").write_text(json.dumps(read))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    overrides = uneven_data(folder)
    (folder / "overrides.json").write_text(json.dumps(overrides))
    for layout, sizes in LAYOUTS.items():
        for number, size in enumerate(sizes):
            write_tar(folder / layout / f"{number}.tar", pairs(range(sum(sizes[:number]), sum(sizes[:number]) + size)))
    tiny_model(folder / "lm")
    torchrun(__file__, folder)
    return folder, overrides


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradients_of_one(done, method, case):
    folder, overrides = done
    alone = gradients(overrides | CASES[case] | {"train.accumulate": 1})
    torch.testing.assert_close(load_file(folder / f"{method}-{case}.safetensors"), alone)


@pytest.mark.parametrize("method", METHODS)
def test_a_signal_to_one_rank_saves_all_and_the_run_goes_on_unchanged(done, method):
    folder, _ = done
    assert read_rows(folder / f"{method}-stopped/metrics.jsonl")[-1]["step"] == 3
    assert stored(folder / f"{method}-resumed") == stored(folder / f"{method}-whole")


@pytest.mark.parametrize("method", METHODS)
def test_one_process_continues_the_checkpoint_of_two_and_logs_the_same(done, method):
    folder, overrides = done
    grounding.train(None, out=folder / f"{method}-stopped", overrides=overrides | RUN | {"train.accumulate": 2})
    grounding.train(None, out=folder / "alone", overrides=overrides | RUN | {"train.accumulate": 2})
    alone, *others = (
        [{key: value for key, value in row.items() if "second" not in key} for row in read_rows(path / "metrics.jsonl")]
        for path in (folder / "alone", folder / f"{method}-whole", folder / f"{method}-stopped")
    )
    assert others == 2 * [[pytest.approx(row, rel=1e-3) for row in alone]] and "validation_right_image" in alone[1]


def test_two_ranks_say_as_one_does(done):
    grounding.train(None, out=done[0] / "alone-said", overrides=SAYING)
    alone, *others = (
        [row["say"] for row in read_rows(done[0] / f"{name}-said/metrics.jsonl")[7:]] for name in ("alone", *METHODS)
    )
    assert len(alone) == 4 and others == 2 * [pytest.approx(alone, rel=1e-3)]


def test_two_ranks_tune_a_frozen_lm_as_one_does(done):
    grounding.train(None, out=done[0] / "alone-tuned", overrides=tuning(done[0]))
    alone, *others = (load_file(done[0] / f"{name}-tuned/model/changes.safetensors") for name in ("alone", *METHODS))
    assert alone["transformer.wte.change.weight"].any()
    torch.testing.assert_close(others, [alone, alone], atol=2e-3, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_take_equal_steps_and_read_every_sample_once_an_epoch(done, layout):
    first, second = (json.loads((done[0] / f"{layout}-{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == len(second) and sorted(first + second) == list(range(sum(LAYOUTS[layout])))


def test_a_study_under_torchrun_prints_one_report(tmp_path):
    printed = torchrun("-m", "grounding", "run", "--out", tmp_path, *as_options(ONE_TASK | {"seeds": [0]}), "--json")
    assert {score["arm"] for score in json.loads(printed)["scores"]} == {"text", "shuffled", "grounded"}


def test_a_batch_too_small_for_the_ranks_is_refused(tmp_path, monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "64"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(grounding.UsageError, match="too few for 64 processes"):
        grounding.train(None, out=tmp_path, overrides=ONE_TASK)


if __name__ == "__main__":
    each_rank(Path(sys.argv[1]))
