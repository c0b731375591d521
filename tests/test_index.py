import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grounding
from grounding import GroundingError
from grounding.inference.index_folder import IndexFolder
from grounding.inference.searching import nearest
from grounding_eval.retrieval import unit_length
from helpers import picture, write_tar


@pytest.fixture(scope="module")
def model(study):
    return grounding.load(study / "runs/grounded/0", device="cpu")


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/inner").mkdir(parents=True)
    for number in range(40):
        (tmp_path / "photos" / ("inner" * (number % 2)) / f"{number}.PNG").write_bytes(picture(number, format="PNG"))
    return tmp_path / "photos"


def counts(result):
    return [result[name] for name in ("images", "added", "kept", "removed")]


def everything(index, model):
    return {row["path"]: row["score"] for row in grounding.search(index, "red", top=999, model=model)["results"]}


def plainly(photos, model):
    paths = sorted(map(str, photos.rglob("*.PNG")))
    return pytest.approx(dict(zip(paths, model.score(paths, "red")[:, 0], strict=True)), abs=1e-3)


@given(st.integers(0, 1000), st.integers(1, 300))
def test_nearest_equals_a_plain_sort(seed, top):
    rng = np.random.default_rng(seed)
    vectors = unit_length(rng.normal(size=(201, 24)) * 0.05 + 1).astype(np.float32)  # close, so that rounding matters
    stored, query, gone = vectors[1:].astype(np.float16), vectors[0], rng.choice(200, 20, replace=False).tolist()
    scores = np.delete(stored.astype(np.float32) @ query, gone)
    found = nearest(stored, query, top, gone)
    assert [score for _, score in found] == pytest.approx(np.sort(scores)[::-1][:top], abs=1e-6)
    assert not {row for row, _ in found} & set(gone)


def test_an_index_follows_its_folder(photos, model, tmp_path):
    index = tmp_path / "index"
    (photos / "broken.jpg").write_bytes(picture(1)[:300])
    (photos / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    first = grounding.index(model, photos, out=index)
    assert counts(first) == [40, 40, 0, 0]
    assert [os.path.basename(row["path"]) for row in first["skipped"]] == ["broken.jpg", "phone.HEIC"]
    assert counts(grounding.index(model, photos, out=index)) == [40, 0, 40, 0]
    (photos / "0.PNG").write_bytes(picture(99, format="PNG"))
    (photos / "inner/1.PNG").unlink()
    (photos / os.fsdecode(b"caf\xe9.PNG" if sys.platform == "linux" else b"new.PNG")).write_bytes(picture(77))
    assert counts(grounding.index(model, photos, out=index)) == [40, 2, 38, 1]
    assert everything(index, model) == plainly(photos, model)
    shutil.copytree(photos / "inner", tmp_path / "photo")  # Its name starts like the other's.
    assert counts(grounding.index(model, tmp_path / "photo", out=index)) == [59, 19, 40, 0]


def test_an_unplugged_drive_is_kept_and_a_renamed_folder_is_followed(photos, model, tmp_path):
    index, drive = tmp_path / "index", tmp_path / "drive"
    (photos / "inner").rename(drive)
    (photos / "usb").symlink_to(drive)
    assert counts(grounding.index(model, photos, out=index)) == [40, 40, 0, 0]
    drive.rename(tmp_path / "unplugged")
    result = grounding.index(model, photos, out=index)
    assert counts(result) == [40, 0, 40, 0] and result["skipped"][0]["path"] == str(photos / "usb")
    (tmp_path / "unplugged").rename(drive)
    (renamed := photos.rename(tmp_path / "renamed")).joinpath("0.PNG").unlink()
    assert counts(grounding.index(model, renamed, out=index)) == [39, 39, 0, 40]
    assert all(map(os.path.exists, everything(index, model)))


def test_class_numbers_in_shards_are_labels(model, tmp_path):
    members = [member for n in range(3) for member in ((f"{n}.jpg", picture(n)), (f"{n}.cls", str(n % 2)))]
    shard = write_tar(tmp_path / "test/0.tar", members)
    result = grounding.classify(model, classes=["cat", "dog"], labels=shard.parent)
    assert [row["labels"] for row in result["images"]] == [["cat"], ["dog"], ["cat"]]
    with pytest.raises(grounding.UsageError, match="--classes"):
        grounding.classify(model, labels=shard)


def test_an_interrupted_index_keeps_what_it_had_finished(photos, model, tmp_path, monkeypatch):
    add = IndexFolder.add

    def cut_short(stored, *batch):
        if stored.rows == 32:
            with (stored.folder / "embeddings.f16").open("ab") as file:
                file.write(b"half a row")
            raise KeyboardInterrupt
        add(stored, *batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IndexFolder, "add", cut_short)
        grounding.index(model, photos, out=tmp_path / "index")
    assert len(everything(tmp_path / "index", model)) == 32
    assert counts(grounding.index(model, photos, out=tmp_path / "index")) == [40, 8, 32, 0]
    assert everything(tmp_path / "index", model) == plainly(photos, model)


def test_an_index_is_tied_to_its_model(study, photos, tmp_path, cli):
    run, other = shutil.copytree(study / "runs/grounded/0", tmp_path / "run"), study / "runs/grounded/1"
    assert cli("index", run, photos, "--out", tmp_path / "index")[0] == 0
    for command in (["index", other, photos, "--out"], ["search", "--image", photos / "0.PNG", "--model", other]):
        status, _, error = cli(*command, tmp_path / "index")
        assert status == 1 and "other weights" in error
    run.rename(tmp_path / "moved")
    assert "--model" in cli("search", tmp_path / "index", "red")[2]
    _, printed, _ = cli("search", tmp_path / "index", "--image", photos / "4.PNG", "--model", tmp_path / "moved")
    score, path = printed.splitlines()[0].split("\t")
    assert (float(score), path) == (pytest.approx(1, abs=1e-3), str(photos / "4.PNG"))


def test_shards_need_no_captions_and_the_gallery_keeps_text_as_text(model, tmp_path):
    members = [(f"<b>{number}.png", picture(number, format="PNG")) for number in range(5)]
    shard = write_tar(tmp_path / "shards/s.tar", [*members, ("bad.jpg", b"junk")])
    result = grounding.index(model, shard.parent, out=tmp_path / "index")
    assert result["images"] == 5 and result["skipped"][0]["key"] == "bad"
    for _ in range(2):
        grounding.search(tmp_path / "index", "<script>{{ 7 * 7 }}", html=tmp_path / "found.html", model=model)
    page = (tmp_path / "found.html").read_text()
    assert page.count("base64,/9j/") == 5 and "&lt;script&gt;{{ 7 * 7 }}" in page and "&lt;b&gt;3" in page
    write_tar(shard, members[:2])
    assert counts(grounding.index(model, shard, out=tmp_path / "index")) == [2, 0, 2, 3]


def test_mistakes_are_named_and_nothing_is_overwritten(photos, model, tmp_path):
    grounding.index(model, photos, out=tmp_path / "index")
    (tmp_path / "empty").mkdir()
    for words, mistake in {
        "already in use": lambda: grounding.index(model, photos, out=photos),
        "holds no images": lambda: grounding.index(model, tmp_path / "empty", out=tmp_path / "index"),
        "does not exist": lambda: grounding.index(model, tmp_path / "typo", out=tmp_path / "index"),
        "not an index": lambda: grounding.search(photos, "red"),
        "either a text or an image": lambda: grounding.search(tmp_path / "index", " "),
        "not a gallery": lambda: grounding.search(tmp_path / "index", "red", html=photos / "0.PNG"),
    }.items():
        with pytest.raises(GroundingError, match=words):
            mistake()
    os.truncate(tmp_path / "index/embeddings.f16", 100)
    with pytest.raises(GroundingError, match="cut short"):
        grounding.search(tmp_path / "index", "red", model=model)
