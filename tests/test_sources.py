"""How a source is understood: each layout gives the right captions, or a refusal that names the way out."""

import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import grounding
from grounding import GroundingError
from grounding.data.sources import open_split
from grounding_datasets.captions import captions_in_cell
from grounding_datasets.images import decode, thumbnail
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.shards import open_shards
from helpers import pairs, picture, read_rows, tiny_model, tiny_vision_tower, write_tar


def lay_out(folder, files):
    """`files` maps names to their content. A list of names, or a name with None, makes images."""
    for number, (name, content) in enumerate((files if isinstance(files, dict) else dict.fromkeys(files)).items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = picture(number) if content is None else content
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def parquet(columns, classes=None):
    table, file = pa.table(columns), io.BytesIO()
    features = {"label": {"_type": "ClassLabel", "names": classes}} if classes else {}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, file)
    return file.getvalue()


def embedded(*numbers):
    return [{"bytes": picture(number), "path": f"{number}.jpg"} for number in numbers]


def captions_of(tmp_path, files, **options):
    grounding.pack(lay_out(tmp_path / "set", files), tmp_path / "out", **options)
    return list(open_shards([str(tmp_path / "out")]).all_captions())


def train_split(source):
    return open_split(grounding.load_config("world", {"data.train": [source]}), "train")


def table(text):
    return {"a.jpg": None, "b.jpg": None, "t.csv": text}


def named(*things):
    return [f"a photo of the {thing}" for thing in things]


CHAT = [{"image": "a.jpg", "chat": [{"from": "human", "value": "<image>?"}, {"from": "gpt", "value": "x"}]}]
KARPATHY = [{"filename": f"{s}.jpg", "split": s, "sentences": [{"raw": s}]} for s in ("train", "restval", "test")]
COCO = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": "x"}]}
BOXES = COCO | {"annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}
TWO_READINGS = table("file,caption\na.jpg,row") | {"a.txt": "sidecar"}
UNKNOWN_TABLE = {"cat/a.jpg": None, "dog/b.jpg": None, "liste.csv": "Bild;Satz\ncat/a.jpg;eine Katze"}
READ = {
    "nested metadata": (
        {"train/b1/a.jpg": None, "train/metadata.jsonl": '{"file_name": "b1/a.jpg", "text": "x"}'},
        {},
        ["x"],
    ),
    "numbered columns": (table("file,caption_3,Caption 2,caption\na.jpg,z,,x"), {}, ["x", "z"]),
    "lists in cells": (table("file,caption\na.jpg,\"['w', 'x']\"\nb.jpg,['y' 'z']"), {}, ["w", "x", "y", "z"]),
    "brackets that are text": (table("file,caption\na.jpg,[sic] x [1]\nb.jpg,#N/A"), {}, ["[sic] x [1]"]),
    "a chosen column": (table("file,title,description\na.jpg,IMG_1,x"), {"caption_column": "description"}, ["x"]),
    "a chat": ({"a.jpg": None, "chat.json": json.dumps(CHAT)}, {"caption_column": "chat"}, ["x"]),
    "sidecars": (
        {"a.jpg": None, "a.caption": "x", "b.jpg": None, "b.jpg.json": '{"title": "b.jpg", "description": "y"}'},
        {},
        ["x", "y"],
    ),
    "img2dataset": (
        {"0/a.jpg": None, "0/a.txt": "x\ny", "0/a.json": '{"caption": "x\\ny"}', "0_stats.json": "{}"},
        {},
        ["x y"],
    ),
    "chosen sidecars": (TWO_READINGS, {"caption_column": "txt"}, ["sidecar"]),
    "chosen folders": (UNKNOWN_TABLE, {"label_column": "folder"}, named("cat", "dog")),
    "a stray archive": (table("file,caption\na.jpg,x") | {"backup.tar": "anything"}, {}, ["x"]),
    "notes beside classes": ({"cat/a.jpg": None, "dog/b.jpg": None, "notes.txt": "In May."}, {}, named("cat", "dog")),
    "classes that sound like splits": (
        ["bus/a.jpg", "test_tube/b.jpg", "train/c.jpg"],
        {},
        named("bus", "test tube", "train"),
    ),
    "a train in the test split": (
        ["test/bus/a.jpg", "test/train/b.jpg", "train/bus/c.jpg"],
        {"split": "test"},
        named("bus", "train"),
    ),
    "restval": (
        {"k.json": json.dumps({"images": KARPATHY})} | dict.fromkeys(image["filename"] for image in KARPATHY),
        {"split": "train"},
        ["train", "restval"],
    ),
    "COCO as published": (
        {"annotations/captions_val2017.json": json.dumps(COCO), "annotations/captions_train2017.json": json.dumps(COCO)}
        | {"annotations/instances_val2017.json": json.dumps(BOXES), "val2017/1.jpg": None},
        {"split": "val"},
        ["x"],
    ),
    "the image itself before its name": (
        {"t.parquet": parquet({"filename": ["gone.jpg"], "image": embedded(0), "caption": [["x", "y"]]})},
        {},
        ["x", "y"],
    ),
}
REFUSED = {
    "two readings": (TWO_READINGS, "--caption-column txt"),
    "an unknown table": (UNKNOWN_TABLE, "liste.csv.*--label-column folder"),
    "unknown sidecars": (
        {"cat/a.jpg": None, "cat/a.xmp": "<x/>", "dog/b.jpg": None},
        "a.xmp.*--label-column folder",
    ),
    "a title and a description": (table("file,title,description\na.jpg,IMG_1,x"), "--caption-column"),
    "ids": (["n01440764/a.jpg", "n01443537/b.jpg"], "ids, not words"),
    "containers": (["photos/a.jpg", "batch 2/b.jpg", "DCIM/100APPLE/c.jpg"], "no captions"),
    "one folder": (["holiday/a.jpg", "holiday/b.jpg"], "--label-column folder"),
    "two tables": (table("file,caption\na.jpg,x") | {"old/t.csv": "file,caption\na.jpg,y"}, "several tables"),
    "a damaged table": (
        {"a/1.jpg": None, "a/t.csv": "file,text\n1.jpg,x", "b/1.jpg": None, "b/t.csv": "1.jpg,y"},
        "t.csv has no header",
    ),
    "a damaged piece": ({"0.parquet": parquet({"image": embedded(0), "text": ["x"]}), "1.parquet": "PAR"}, "1.parquet"),
}
SPLIT_LAYOUTS = {
    "long names": ["Training/cat/a.jpg", "Training/dog/b.jpg", "Testing/cat/c.jpg"],
    "deep": ["data/train/cat/a.jpg", "data/train/dog/b.jpg", "data/test/cat/c.jpg"],
    "inside classes": ["cat/train/a.jpg", "dog/train/b.jpg", "cat/test/c.jpg"],
    "prefixed": ["seg_train/cat/a.jpg", "seg_train/dog/b.jpg", "seg_test/cat/c.jpg"],
    "image names": {f"{name}.{kind}": c for name in ("train_1", "test_1") for kind, c in (("jpg", None), ("txt", "x"))},
    "blanks": table("file,caption,split\na.jpg,x,\nb.jpg,y,test"),
    "typed by hand": table("file,caption,Set\na.jpg,x,train\nb.jpg,y, test."),
    "a flag": table("file,caption,is_train\na.jpg,x,1\nb.jpg,y,0"),
    "paths": {"train/a.jpg": None, "test/b.jpg": None, "t.csv": "file,caption\ntrain/a.jpg,x\ntest/b.jpg,y"},
    "a trial": {"train/a.jpg": None, "test/b.jpg": None, "test.csv": "file,text\ntrain/a.jpg,x\ntest/b.jpg,y"},
    "tables": {"a.jpg": None, "b.jpg": None, "train.csv": "file,text\na.jpg,x", "test.csv": "file,text\nb.jpg,y"},
    "parquet": {
        f"data/{split}-00000-of-00001.parquet": parquet({"image": embedded(number), "text": [split]})
        for number, split in enumerate(("train", "test"))
    },
}


@pytest.mark.parametrize("layout", READ)
def test_a_layout_gives_its_captions(tmp_path, layout):
    files, options, expected = READ[layout]
    assert captions_of(tmp_path, files, **options) == expected


@pytest.mark.parametrize("layout", REFUSED)
def test_a_doubtful_layout_is_refused(tmp_path, layout):
    files, message = REFUSED[layout]
    with pytest.raises(GroundingError, match=message):
        captions_of(tmp_path, files)


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_splits_are_never_merged_unasked(tmp_path, layout):
    with pytest.raises(GroundingError, match=r"holds the splits test, .*--split"):
        captions_of(tmp_path, SPLIT_LAYOUTS[layout])
    assert len(captions_of(tmp_path, SPLIT_LAYOUTS[layout], split="test")) == 1
    both = "unnamed+test" if layout == "blanks" else "train+test"
    assert grounding.pack(tmp_path / "set", tmp_path / "both", split=both)["samples"] > 1


@pytest.mark.parametrize("names", [("set-train-0.tar", "set-test-0.tar"), ("train/0.tar", "test/0.tar")])
def test_shards_have_splits_too(tmp_path, names):
    for number, name in enumerate(names):
        write_tar(tmp_path / name, pairs([number]))
    with pytest.raises(GroundingError, match="splits test, train"):
        train_split(str(tmp_path))
    assert list(train_split({"path": str(tmp_path), "split": "test"}).pooled.all_captions()) == ["caption 1"]
    assert grounding.check(tmp_path)["samples"] == 2


def test_splits_inside_a_shard_are_not_merged(tmp_path):
    members = [(f"{split}/{name}", data) for n, split in enumerate(("train", "test")) for name, data in pairs([n])]
    with pytest.raises(GroundingError, match=r"splits test, train.*--split"):
        train_split(str(write_tar(tmp_path / "all.tar", members)))


@given(st.lists(st.text(min_size=1).filter(lambda text: "\0" not in text), min_size=1, max_size=4))
def test_a_printed_list_is_read_back(captions):
    for printed in (json.dumps(captions), repr(captions), str(np.array(captions))):
        assert captions_in_cell(printed) == captions


def test_a_list_names_images_without_their_suffix(tmp_path):
    (tmp_path / "list.txt").write_text("pie/1\nwaffle/1\n")
    files = ["pie/1.jpg", "pie/2.jpg", "waffle/1.jpg"]
    assert captions_of(tmp_path, files, only=tmp_path / "list.txt") == named("pie", "waffle")


def test_the_plan_is_printed_and_stored_and_accounts_for_everything(tmp_path, cli):
    folder = lay_out(tmp_path / "set", table("file,caption,mood\na.jpg,x,glad") | {"backup.tar": "anything"})
    (folder / "usb").symlink_to(tmp_path / "unplugged")
    status, printed, _ = cli("pack", folder, "--out", tmp_path / "out")
    plan = json.loads((tmp_path / "out/pack.json").read_text())["plan"]
    assert status == 0 and printed.startswith("\n".join(plan)) and str(tmp_path) not in "".join(plan)
    assert all(word in "".join(plan) for word in ("t.csv", "not used: mood", "backup.tar"))
    listed = {row["where"]: row["reason"] for row in read_rows(tmp_path / "out/rejected.jsonl")}
    left = {"usb": "the link leads nowhere", "b.jpg": "left over", "backup.tar": "left over"}
    assert listed == {str(folder / name): reason for name, reason in left.items()}
    assert train_split(str(folder)).plans == grounding.check(folder)["plan"] == plan
    assert train_split(str(tmp_path / "out")).plans[1:] == plan


def test_labeled_parquet_on_the_hub(hub, fresh_cache, tmp_path):
    classes = ["tench, Tinca tinca", "golf ball"]
    rows = {"train": ([0, 1], [1, 0]), "validation": ([2], [0]), "test": ([3], [-1])}
    files = {
        f"data/{split}-00000-of-00001.parquet": parquet({"image": embedded(*numbers), "label": labels}, classes)
        for split, (numbers, labels) in rows.items()
    }
    lay_out(hub.folder, files | {"README.md": "A data set."})
    with pytest.raises(GroundingError, match="splits test, train, validation"):
        train_split("hf://datasets/owner/name")
    for path in ("", "/data", "/data/*.parquet", "/data/train-*.parquet", "/data/train-00000-of-00001.parquet"):
        split = train_split({"path": f"hf://datasets/owner/name{path}", "split": "train"})
        assert list(split.pooled.all_captions()) == named("golf ball", "tench")
    assert [hub.requests[name] for name in files] == [1, 0, 0]
    with pytest.raises(GroundingError, match=r"hf://datasets/owner/name/data/test-.*row 1"):
        grounding.pack("hf://datasets/owner/name", tmp_path / "out", split="test")


def test_a_renewed_signature_names_the_same_shard_and_is_stored_nowhere(server, fresh_cache):
    write_tar(server.folder / "0.tar", [*pairs(range(3)), ("lone.jpg", picture())])
    urls = [f"{server.url}/0.tar?{query}" for query in ("sig=SECRET1&se=1", "sig=SECRET2&se=2", "part=2")]
    first, renewed, other = (open_shards([url]).shards[0].file for url in urls)
    assert first.version == renewed.version != other.version and "SECRET" not in repr(first)
    assert not [path for path in fresh_cache.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("entries", ["indexes/*.arrow", "shards/*.tar", "packed/*/*.tar", "packed/*/*.json*"])
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, fresh_cache, server, entries):
    write_tar(server.folder / "0.tar", pairs(range(3)))
    sources = [f"{server.url}/0.tar", str(lay_out(tmp_path / "set", ["cat/a.jpg", "dog/b.jpg"]))]

    def contents():
        splits = [train_split(source).pooled for source in sources]
        return [(shard.image(row), shard.captions(row)) for split in splits for shard, row in split.spread(9)]

    before = contents()
    assert list(fresh_cache.glob(entries))
    for path in fresh_cache.glob(entries):
        path.write_bytes(path.read_bytes()[:40] + b"!")
    assert contents() == before


def test_another_field_of_a_sample_is_no_sample(tmp_path):
    result = grounding.check(write_tar(tmp_path / "0.tar", [*pairs([0]), ("0.seg.png", picture(format="PNG"))]))
    assert (result["samples"], result["problems"]) == (1, [])


def saved(format, **options):
    file = io.BytesIO()
    Image.new("RGB", (32, 16), "red").save(file, format, **options)
    return file.getvalue()


def test_heic_and_bad_metadata_cost_no_photo(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("XML", "x" * 2**21, zip=True)
    photos = {"a.HEIC": saved("HEIF"), "b.png": saved("PNG", pnginfo=notes)}
    photos |= {f"c-{kind}.{kind}": saved(kind, exif=b"Exif\0\0damaged!") for kind in ("png", "jpeg", "webp")}
    texts = {f"{name}.txt": name for name in photos}
    assert captions_of(tmp_path, photos | texts) == sorted(photos)
    for shard, row in open_shards([str(tmp_path / "out")]).spread(9):
        pixels = np.asarray(Image.open(io.BytesIO(shard.image(row))).convert("RGB"), int)
        assert pixels.shape == (16, 32, 3) and np.abs(pixels - (255, 0, 0)).max() < 9


def test_thumbnails_carry_no_metadata():
    data = saved("JPEG", comment="PRIVATE")
    for image in (thumbnail(data, 16), decode(data)):
        image.save(file := io.BytesIO(), "JPEG")
        assert b"PRIVATE" in data and b"PRIVATE" not in file.getvalue()


def test_shards_have_the_bytes_that_webdataset_would_write(tmp_path):
    from webdataset import TarWriter

    write_shards([Sample(picture(), "png", ["é"], "a")], tmp_path / "out")
    with TarWriter(file := io.BytesIO(), encoder=False, mtime=0) as writer:
        record = json.dumps({"captions": ["é"], "source": "a"}).encode()
        writer.write({"__key__": "000000000", "png": picture(), "txt": "é".encode(), "json": record})
    assert (tmp_path / "out/shard-000000.tar").read_bytes() == file.getvalue()


def test_packing_needs_no_torch(tmp_path):
    program = "import grounding, sys; grounding.pack(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    folder = lay_out(tmp_path / "set", ["cat/a.jpg", "dog/b.jpg"])
    assert subprocess.run([sys.executable, "-c", program, folder, tmp_path / "out"], check=False).returncode == 0


def test_the_public_things_config_runs_against_a_stand_in(hub, tmp_path):
    """The shipped address, on files of the same names and columns. Towers, steps and tasks are cut down."""
    classes = ["tench, Tinca tinca", "golf ball", "apple", "jar"]
    names = ["train-00000-of-00052-ab", "val-00000-of-00002-b5", "val-00001-of-00002-85", "test-00000-of-00004-cd"]
    files = {
        f"data/{name}.parquet": parquet(
            {"image": embedded(*range(20 * n, 20 * n + 20)), "label": [0, 1, 2, 3] * 5}, classes
        )
        for n, name in enumerate(names)
    }
    lay_out(hub.folder, files)
    overrides = {
        "seeds": [0],
        "device": "cpu",
        "train.threads": None,
        "data.holdout": 0.3,
        "eval.tasks": ["world_size:4"],
    }
    overrides |= {"train.steps": 2, "train.batch_size": 4, "train.read_every": 2, "verdict": {}}
    overrides |= {"model.text.name": str(tiny_model(tmp_path / "lm")), "model.vision.image_size": 56}
    overrides |= {"model.vision.name": str(tiny_vision_tower(tmp_path / "vision", width=64))}
    report = grounding.run_study("things-hub", out=tmp_path / "out", overrides=overrides)
    assert report["data"]["train"]["samples"] + report["data"]["test"]["samples"] == 40 and len(report["arms"]) == 4
    assert [hub.requests[name] for name in files] == [0, 1, 1, 0]
    assert grounding.load(tmp_path / "out/runs/grounded/0").encode_text("a photo of the jar").shape == (1, 32)
