import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import grounding
from grounding import GroundingError
from grounding_datasets.shards import open_shards
from grounding_datasets.tables import read_rows as read_table
from helpers import picture, read_rows, write_rows

ROWS = [("a.jpg", "A café, at night"), ("a.jpg", 'The "second" one'), ("b.jpg", "A dog; running")]
EXPECTED = {picture(0): ["A café, at night", 'The "second" one'], picture(1): ["A dog; running"]}


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, name in enumerate(["a.jpg", "b.jpg"]):
        (folder / name).write_bytes(picture(number))
    return folder


def packed(source, **options):
    out = source.parent.parent / "out" if source.is_file() else source.parent / "out"
    grounding.pack(source, out, **options)
    shards = open_shards([str(out)])
    return {shard.image(row): shard.captions(row) for shard, row in shards.locate(range(len(shards)))}


def table(header=("image", "caption"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED_TABLES = {
    "kaggle": table().encode(),
    "open_clip": table(("filepath", "title"), delimiter="\t").encode(),
    "excel utf-8": table().encode("utf-8-sig"),
    "excel windows": table(delimiter=";").encode("cp1252"),
    "excel unicode text": table(delimiter="\t").encode("utf-16"),
    "excel mac": table(lineterminator="\r").encode("mac-roman"),
    "all quoted": table(quoting=csv.QUOTE_ALL).encode(),
    "case and spaces": table((" File Name ", "CAPTION")).encode(),
    "title and empty rows": ("sep=,\r\nMy photos,\r\n,\r\n" + table().replace("\r\n", "\r\n,\r\n\r\n")).encode(),
    "index column": table(("", "image", "caption", ""), [(n, *row, "") for n, row in enumerate(ROWS)]).encode(),
    "windows paths": table(rows=[(f".\\{name.upper()}", caption) for name, caption in ROWS]).encode(),
    "unquoted tabs": "\n".join("\t".join(row) for row in [("image", "caption"), *ROWS]).encode(),
    "flickr tokens from a spreadsheet": table(("a.jpg#0", ROWS[0][1]), [(f"{a}#1", b) for a, b in ROWS[1:]]).encode(),
    "flickr30k": "\n".join(["image_name| comment_number| comment", *(f"{a}| 0| {b}" for a, b in ROWS)]).encode(),
    "flickr tokens": "\r\n".join(f"{name}#{n}\t{caption}" for n, (name, caption) in enumerate(ROWS)).encode(
        "utf-8-sig"
    ),
}


@pytest.mark.parametrize("form", SAVED_TABLES)
def test_a_table_gives_the_same_shards_however_it_was_saved(photos, form):
    (photos / "clean.csv").write_text(table(), encoding="utf-8")
    grounding.pack(photos / "clean.csv", photos.parent / "clean")
    (photos / "captions.txt").write_bytes(SAVED_TABLES[form])
    assert packed(photos / "captions.txt") == EXPECTED
    assert len({(photos.parent / name / "shard-000000.tar").read_bytes() for name in ("clean", "out")}) == 1


@given(
    st.lists(st.tuples(*[st.text('ab,;"|é\n', min_size=1).map("x{}".format)] * 2), max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_table_that_csv_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text(table(("a", "b"), rows, delimiter=separator), encoding="utf-8", newline="")
    assert [tuple(row.cells.values()) for row in read_table(path, lambda names: names == ["a", "b"], "")] == rows


def test_sidecar_text_files(photos):
    (photos / "a.txt").write_text("\n".join(EXPECTED[picture(0)]), encoding="utf-8")
    (photos / "b.jpg.txt").write_text("A dog; running\n")
    (photos / "._a.jpg").write_text("litter")
    assert packed(photos) == EXPECTED


def test_hugging_face_metadata(photos):
    write_rows(photos / "metadata.jsonl", [{"file_name": name, "text": caption} for name, caption in ROWS])
    assert packed(photos) == EXPECTED


def test_columns_that_the_user_names(photos):
    (photos / "t.csv").write_text(table(("Bild", "Satz")), encoding="utf-8")
    with pytest.raises(GroundingError, match=r"t\.csv has no header.*--image-column"):
        packed(photos / "t.csv")
    assert packed(photos / "t.csv", image_column="bild", caption_column="SATZ") == EXPECTED


def test_coco_and_karpathy(photos, tmp_path):
    images = [{"id": name, "file_name": name} for name in ("a.jpg", "b.jpg")]
    coco = {"images": images, "annotations": [{"image_id": name, "caption": caption} for name, caption in ROWS]}
    (photos / "coco.json").write_text(json.dumps(coco))
    assert packed(photos / "coco.json") == EXPECTED
    (tmp_path / "out").rename(tmp_path / "coco")
    images = [
        {"filepath": "photos", "filename": name, "split": split, "sentences": [{"raw": "x"}, {"raw": "y"}]}
        for name, split in (("a.jpg", "train"), ("b.jpg", "test"))
    ]
    (photos / "karpathy.json").write_text(json.dumps({"images": images}))
    with pytest.raises(GroundingError, match="splits test, train"):
        packed(photos / "karpathy.json", images=tmp_path)
    assert packed(photos / "karpathy.json", images=tmp_path, split="test") == {picture(1): ["x", "y"]}


def test_parquet_with_embedded_images_and_class_labels(photos, tmp_path):
    images = [{"bytes": data, "path": None} for data in EXPECTED]
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}
    rows = pa.table({"image": images, "captions": list(EXPECTED.values()), "label": [1, 0]})
    pyarrow.parquet.write_table(
        rows.replace_schema_metadata({"huggingface": json.dumps(features)}), photos / "t.parquet"
    )
    assert packed(photos / "t.parquet") == EXPECTED
    (tmp_path / "out").rename(tmp_path / "captions")
    assert packed(photos / "t.parquet", templates=["a {}"]) == {picture(0): ["a dog"], picture(1): ["a cat"]}


def test_class_folders_and_label_tables(photos, tmp_path):
    for name, label in (("a.jpg", "polar_bear"), ("b.jpg", "dog")):
        (photos / label).mkdir()
        (photos / name).rename(photos / label / name)
    expected = {picture(0): ["a polar bear", "my polar bear"], picture(1): ["a dog", "my dog"]}
    assert packed(photos, templates=["a {}", "my {label}"]) == expected
    (tmp_path / "out").rename(tmp_path / "folders")
    (photos / "labels.csv").write_text("filepath,label\ndog/b.jpg,dog\npolar_bear/a.jpg,7\n")
    assert packed(photos / "labels.csv") == {picture(1): ["a photo of the dog"]}


def test_every_row_is_packed_or_listed_with_its_reason(photos, tmp_path, cli):
    (photos / "c.jpg").write_text("not an image")
    rows = ["a.jpg,good", "b.jpg,", "c.jpg,x", "d.jpg,x", "a.jpg,one,two", ",x", 'a.jpg,"open', "b.jpg,last", "e.jpg,x"]
    (photos / "t.csv").write_text("\n".join(["image,caption", *rows]))
    (tmp_path / "only.txt").write_text("a.jpg\r\nb\r\nC.JPG\r\nd.jpg\r\nz.jpg")
    status, result, _ = cli(
        "pack", photos / "t.csv", "--only", tmp_path / "only.txt", "--out", tmp_path / "out", "--json"
    )
    reasons = {row["where"].split()[-1]: row["reason"] for row in read_rows(tmp_path / "out/rejected.jsonl")}
    expected = {"3": "empty", "4": "unusable image", "5": "not found", "6": "more cells", "7": "no image", "8": "quote"}
    expected |= {"10": "not selected", "z.jpg": "no row"}
    assert (status, result["captions"], reasons.keys()) == (0, 2, expected.keys())
    assert all(expected[line] in reason for line, reason in reasons.items())


def test_webdataset_reads_the_resized_output(photos, tmp_path):
    (photos / "a.jpg").write_bytes(picture(size=(300, 100)))
    (photos / "t.csv").write_text(table(), encoding="utf-8")
    grounding.pack(photos / "t.csv", tmp_path / "out", size=20)
    samples = list(webdataset.WebDataset([str(tmp_path / "out/shard-000000.tar")], shardshuffle=False))
    assert [Image.open(io.BytesIO(sample["jpg"])).size for sample in samples] == [(60, 20), (16, 16)]
    assert [sample["txt"].decode() for sample in samples] == ["A café, at night", "A dog; running"]


def test_pack_never_overwrites_or_leaves_a_part(photos, tmp_path, monkeypatch):
    (photos / "t.csv").write_text(table(), encoding="utf-8")
    with pytest.raises(GroundingError, match="already in use"):
        grounding.pack(photos / "t.csv", photos)
    monkeypatch.setattr("grounding_datasets.shard_writer.SAMPLES_PER_SHARD", 1)
    grounding.pack(photos / "t.csv", tmp_path / "two")
    (tmp_path / "two/shard-000001.tar").unlink()
    with pytest.raises(GroundingError, match="shard-000001"):
        open_shards([str(tmp_path / "two")])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("grounding_datasets.shard_writer.write_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        grounding.pack(photos / "t.csv", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["photos", "two"]


@pytest.mark.parametrize(
    ("source", "only", "counts"),
    [
        ("flickr8k/Flickr8k.token.txt", "flickr8k/Flickr_8k.testImages.txt", (1000, 5000)),
        ("coco/captions.json", None, (1246, 3406)),
        ("objects/labels.csv", None, (4715, 4715)),
    ],
)
def test_published_photo_sets(shared_data, tmp_path, source, only, counts):
    result = grounding.pack(
        shared_data / "photos" / source, tmp_path / "out", only=only and shared_data / "photos" / only
    )
    assert (result["samples"], result["captions"], result["rejected"]) == (*counts, 0)


def test_a_workbook_is_read_like_a_table(tmp_path):
    import openpyxl

    from grounding_eval.tasks import load_tasks

    for number in (1, 2):
        (tmp_path / f"{number}.jpg").write_bytes(picture(number))
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for name, rows in {
        "captions": [["Holiday"], [], [None, "Photo", "Caption"], [None, 1, 'a "red", ball'], [], [None, "3.jpg", "x"]],
        "questions": [["Context", "Choices", "Label"], ["Snow is", "hot|cold", "cold"]],
    }.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "all.xlsx")
    result = grounding.pack(tmp_path, tmp_path / "shards")
    assert (result["samples"], result["rejected"]) == (1, 1)
    assert "all.xlsx, row 6" in (tmp_path / "shards/rejected.jsonl").read_text()
    assert load_tasks([str(tmp_path / "all.xlsx")])[0].questions[0].label == 1
    book.copy_worksheet(book["captions"])
    book.save(tmp_path / "all.xlsx")
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "all.xlsx").read_bytes()[:300])
    for name, message in (("all.xlsx", "several such sheets"), ("cut.xlsx", "Save it again")):
        with pytest.raises(grounding.GroundingError, match=message):
            grounding.pack(tmp_path / name, tmp_path / "other")
