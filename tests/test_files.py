import base64
import csv
import logging
import os
import shutil
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import grounding
from grounding import GroundingError
from grounding_datasets import remote
from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.files import (
    atomic,
    cache_dir,
    read_json,
    read_text,
    read_versioned,
    remove_unfinished,
    write_json,
)
from grounding_datasets.common.logs import log
from grounding_datasets.common.secrets import without_secrets
from grounding_datasets.corpus import tokenize_corpus
from grounding_datasets.tables import read_rows
from grounding_datasets.world import World


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_written_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with atomic(tmp_path / "model") as scratch:
            scratch.mkdir()
            (scratch / "weights").touch(0o600)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "model/weights").stat().st_mode) == mode


def test_only_our_own_scratch_files_and_shard_copies_are_deleted(tmp_path, fresh_cache, monkeypatch):
    ours = [tmp_path / ".model.0123abcd.partial", cache_dir("shards") / f"{'a' * 20}.tar"]
    theirs = [tmp_path / ".thesis.partial", cache_dir("shards") / "train-000.tar"]
    for path in ours + theirs:
        path.write_text("data")
    monkeypatch.setenv("GROUNDING_CACHE_GB", "0")
    remove_unfinished(tmp_path)
    remote.trim_cache(keep=tmp_path)
    assert [path for path in ours + theirs if path.exists()] == theirs


@pytest.mark.parametrize("damage", [b"", b"who", b"WHOLE", None])
def test_a_cache_entry_is_made_once_and_again_when_damaged(tmp_path, damage):
    made = []

    def make(scratch):
        made.append(scratch.mkdir())
        (scratch / "part").write_bytes(b"whole")

    part = ensure_cached(tmp_path / "a/entry", make) / "part"
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    ensure_cached(tmp_path / "a/entry", make)
    ensure_cached(tmp_path / "b/entry", make)
    assert len(made) == 1
    if damage is None:
        part.unlink()
    else:
        part.write_bytes(damage)
        os.utime(part, (1, 1))  # The clock may not have moved since it was made.
    assert (ensure_cached(tmp_path / "a/entry", make) / "part").read_bytes() == b"whole" and len(made) == 2


def test_a_cut_corpus_and_a_cut_world_are_made_again(fresh_cache):
    def corpus():
        return tokenize_corpus(iter(["abcdefgh"]), lambda lines: [list(line.encode()) for line in lines], 2, "key")

    for make in (lambda: corpus().tokens, lambda: World(0, 24, 1).shards("test") / "shard-000000.tar"):
        whole = make().read_bytes()
        os.truncate(make(), 8)
        assert make().read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.tar?sig=x&expires=1 failed", "https://host/a.tar failed"),
        ("'https://token@host/a.tar?opaque'", "'https://host/a.tar'"),
        ("s3://key:secret@bucket/a.tar", "s3://bucket/a.tar"),
        ("/home/ann/a, '/home/ann' and file:///home/ann/b", "~/a, '~' and file://~/b"),
        ("https://me:${PASSWORD}@host/a.tar?sig=${SIGNATURE}&download=true", None),
        ("s3://bucket/a-?.tar abfs://box@account/a hf://datasets/a/b@main/c", None),
        ("/home/anna/a /home/ann.b /mnt/home/ann/a https://host/home/ann/a ${DATA}/home/ann", None),
    ],
)
def test_secrets_go_and_working_addresses_stay(monkeypatch, caplog, text, shown):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.WARNING, "grounding"):
        log.warning("%s", text)
    assert without_secrets(text) == str(GroundingError(text)) == caplog.messages[-1] == (shown or text)


def test_a_record_hides_the_home_folder_and_still_finds_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    write_json(tmp_path / "index.json", record := {"format": 1, "model": "/home/ann/run"})
    assert "ann" not in (tmp_path / "index.json").read_text() and read_versioned(tmp_path / "index.json", 1) == record


def test_a_password_is_sent_and_never_shown(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:right@1").decode():
                return self.send_error(401)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"data")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        remote.download(f"http://me:right%401@{host}/a", tmp_path / "a")
        for url in (f"http://me:SECRET@{host}/a", f"http://{host}/a b?sig=SECRET"):
            with pytest.raises(GroundingError, match=host) as error:
                remote.download(url, tmp_path / "b")
            assert "SECRET" not in str(error.value) and error.value.__suppress_context__
        server.shutdown()
    assert (tmp_path / "a").read_bytes() == b"data"


@pytest.mark.parametrize(
    "text",
    [
        "Un cœur très âgé, où l\u2019été a été créé à Noël",
        "„Größe“ \u2013 süße Äpfel für 5 €, 3 m³, ½ Maß",
        "¿El niño añadió un pingüino? ¡Sí, a 20ºC!",
        "O cão põe a «maçã» no açúcar, ações",
        "Così è più bella la città, però",
        "Blåbær og rødgrød på øen; hyvää päivää; £5",
    ],
)
def test_western_european_text_is_read(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "t.csv") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("рыжая собака", "cp1251"),
        ("ένας σκύλος", "cp1253"),
        ("כלב חום", "cp1255"),
        ("كلب بني", "cp1256"),
        ("茶色の犬", "cp932"),
        ("一只狗", "gbk"),
        ("갈색 개", "cp949"),
        ("mały pies", "cp1250"),
        ("černý pes", "cp1250"),
        ("egy nő sétál", "cp1250"),
        ("o pisică şi un câine", "cp1250"),
        ("köpek koşuyor", "cp1254"),
        ("rudas šuo", "cp1257"),
        ("un café noir", "cp850"),
        ("un café noir", "mac_roman"),
    ],
)
def test_other_code_pages_are_refused(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(f"file,caption\r\na.jpg,{text}\r\n".encode(encoding))
    with pytest.raises(GroundingError, match=r"t\.csv, line 2: .* Save it as UTF-8"):
        read_text(tmp_path / "t.csv")


def rows_of(path, text=None):
    if text is not None:
        path.write_text(text)
    return [row.fault or list(row.cells.values()) for row in read_rows(path, lambda names: len(names) > 1, "")]


def test_a_stray_quote_swallows_no_rows_and_a_failed_formula_is_no_text(tmp_path):
    fault, *rows = rows_of(tmp_path / "t.csv", 'file,caption\n1.jpg,"big dog\n2.jpg,a cat\n3.jpg,27"\n4.jpg,#N/A\n')
    assert "quote is not closed" in fault and rows == [["2.jpg", "a cat"], ["3.jpg", '27"'], ["4.jpg", None]]
    fault, row = rows_of(tmp_path / "t.csv", 'context,choices,label\n"Big is,a|b,0\nSize 27",c|d,1\n')
    assert "quote is not closed" in fault and row == ['Size 27"', "c|d", "1"]


@given(st.lists(st.text('ab1 ,."\n').map("x{}x".format), min_size=1, max_size=4))
def test_captions_of_several_lines_are_read_as_they_were_written(tmp_path_factory, captions):
    rows = [[f"{number}.jpg", caption] for number, caption in enumerate(captions)]
    with (path := tmp_path_factory.getbasetemp() / "lines.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file", "caption"], *rows])
    assert rows_of(path) == rows


def test_long_cells_are_read_and_deep_json_is_named(tmp_path):
    assert rows_of(tmp_path / "t.csv", f'a,b\n"{"x, " * 50_000}",y\n') == [["x, " * 50_000, "y"]]
    assert "nested too deeply" in rows_of(tmp_path / "t.jsonl", '{"a":' + "[" * 99_999 + "]" * 99_999 + "}")[0]
    with pytest.raises(GroundingError, match=r"t\.jsonl.*nested too deeply"):
        read_json(tmp_path / "t.jsonl")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    "text",
    ["data: " + "[" * 999 + "]" * 999, "data: &a [*a]", ALIASES, "seeds: !!int x", "a: !!bool x", "a: !!map x"],
    ids=range(6),
)
def test_yaml_that_breaks_the_parser_is_named(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(grounding.UsageError, match=r"c\.yaml.* is not valid YAML"):
        grounding.load_config(tmp_path / "c.yaml")


def test_a_date_is_a_folders_name():
    for name in ("2024-13-01", "2024-12-01"):
        assert grounding.load_config(overrides=[f"data.train={name}"]).data.train[0].path == name
