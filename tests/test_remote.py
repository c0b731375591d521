import hashlib

import fsspec
import pytest

import grounding
from grounding import GroundingError
from grounding_datasets.sampling import Mixture
from grounding_datasets.shards import open_shards
from grounding_eval.tasks import downloads
from helpers import pairs, tiny_model, tiny_vision_tower, write_rows, write_tar


def test_a_read_that_fails_midway_is_retried(server):
    write_tar(server.folder / "0.tar", pairs(range(20)))
    server.faults = [None, "cut", "busy"]
    assert len(open_shards([f"{server.url}/0.tar"])) == 20
    assert server.requests["0.tar"] == 4


@pytest.mark.parametrize("fault", ["cut", "cut with no length", "busy"])
def test_a_lasting_failure_is_an_error_and_never_a_shorter_epoch(server, fault):
    write_tar(server.folder / "0.tar", pairs(range(20)))
    server.lasting_fault = fault
    with pytest.raises(GroundingError, match=r"0\.tar") as error:
        open_shards([f"{server.url}/0.tar?signature=secret"])
    assert "secret" not in str(error.value)
    server.lasting_fault = None
    assert len(open_shards([f"{server.url}/0.tar?signature=secret"])) == 20


def test_a_missing_remote_shard_is_named_before_any_download(server, fresh_cache):
    for number in (0, 2):
        write_tar(server.folder / f"{number}.tar", pairs([number]))
    with pytest.raises(GroundingError, match=r"1\.tar.*404"):
        open_shards([f"{server.url}/{{0..2}}.tar"])
    assert not list(fresh_cache.rglob("*.tar"))


def test_the_cache_keeps_to_its_size_and_an_epoch_fetches_each_shard_once(server, fresh_cache, monkeypatch):
    sizes = [write_tar(server.folder / f"{n}.tar", pairs(range(4 * n, 4 * n + 4))).stat().st_size for n in range(48)]
    monkeypatch.setenv("GROUNDING_CACHE_GB", str(17 * max(sizes) / 1e9))
    shards = open_shards([f"{server.url}/{{0..47}}.tar"])
    server.requests.clear()
    epoch = Mixture([shards], [1], seed=0, shuffle_images=True).pairs(0, 192)
    assert len({pair.image[0].image(pair.image[1]) for pair in epoch}) == 192
    assert max(server.requests.values()) == 1
    assert len(list(fresh_cache.glob("shards/*.tar"))) <= 17


def test_fsspec_stores(tmp_path, fresh_cache):
    for number in range(2):
        data = write_tar(tmp_path / "s.tar", pairs([number])).read_bytes()
        fsspec.filesystem("memory").pipe(f"/bucket/{number}.tar", data)
    for pattern in ("memory://bucket", "memory://bucket/*.tar", "memory://bucket/{0..1}.tar"):
        assert list(open_shards([pattern]).all_captions()) == ["caption 0", "caption 1"]


@pytest.mark.parametrize("name", ["cc3m", "cc3m-laptop"])
def test_cc3m_configs_run_against_a_stand_in(hub, tmp_path, name):
    """The shipped addresses, on shards of the same names and layout. Towers and steps are cut down."""
    overrides = {"seeds": [0], "train.steps": 2, "train.batch_size": 4, "device": "cpu"}
    for number in range(576 + 16):
        file = f"cc3m-train-{number:04d}.tar" if number < 576 else f"cc3m-validation-{number - 576:04d}.tar"
        write_tar(hub.folder / file, [*pairs([number]), (f"{number}.json", '{"status": "success"}')])
    task = write_rows(
        tmp_path / "task.jsonl", [{"context": f"{n}", "choices": ["a", "b"], "label": 0} for n in range(4)]
    )
    overrides |= {"eval.tasks": [str(task)], "verdict.primary": None, "verdict.subset": "all"}
    overrides |= {"model.text.name": str(tiny_model(tmp_path / "lm")), "model.vision.image_size": 56}
    overrides |= {"model.vision.name": str(tiny_vision_tower(tmp_path / "vision"))}
    report = grounding.run_study(name, out=tmp_path / "out", overrides=overrides)
    assert report["data"]["train"]["samples"] == (576 if name == "cc3m" else 2)
    assert report["data"]["test"]["also_in_train"] == 0 and len(report["arms"]) == 4


@pytest.fixture
def pinned(server, monkeypatch):
    (server.folder / "mass.json").write_bytes(content := b"published\ncontent\n")
    entry = {"url": f"{server.url}/mass.json", "sha256": hashlib.sha256(content).hexdigest()}
    monkeypatch.setitem(downloads.pinned_files(), "vec/mass.json", entry)
    return content


def test_task_data_is_downloaded_once_despite_bad_replies(server, pinned):
    server.faults = ["cut", "corrupt", "cut with no length"]
    assert [downloads.find_file("vec/mass.json").read_bytes() for _ in range(2)] == [pinned] * 2
    assert server.requests["mass.json"] == 4


@pytest.mark.parametrize("fault", ["cut", "corrupt", "busy"])
def test_a_failed_download_says_which_file_to_put_where(server, pinned, fresh_cache, fault):
    server.lasting_fault = fault
    with pytest.raises(GroundingError, match=rf"{server.url}/mass.json.*text/vec/mass.json.*GROUNDING_DATA"):
        downloads.find_file("vec/mass.json")
    assert not [path for path in fresh_cache.rglob("*") if path.is_file()]


def test_local_data_comes_first_and_must_be_the_published_file(server, pinned, tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_DATA", str(tmp_path))
    (local := tmp_path / "text/vec/mass.json").parent.mkdir(parents=True)
    local.write_bytes(pinned.replace(b"\n", b"\r\n"))
    assert downloads.find_file("vec/mass.json") == local and not server.requests
    local.write_bytes(pinned[:-5])
    with pytest.raises(GroundingError, match="differs from the published file"):
        downloads.find_file("vec/mass.json")
