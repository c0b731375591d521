import json
import logging
import os
import signal
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import fsspec
import pytest
from hypothesis import settings

import grounding
from grounding.cli import main
from grounding_datasets import remote
from grounding_datasets.common.logs import log
from helpers import SHARED_DATA, SMALL_WORLD

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GROUNDING_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("GROUNDING_DATA", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for jobs in the background.
    remote.RETRY_PAUSES = (0.01, 0.01, 0.01)


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shared_data(monkeypatch):
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the published data sets; see docs/development.md")
    monkeypatch.setenv("GROUNDING_DATA", str(SHARED_DATA))
    return SHARED_DATA


@pytest.fixture(scope="session")
def study(tmp_path_factory, private_cache):
    """A small planted world with two seeds, trained just long enough to use its images."""
    out = tmp_path_factory.mktemp("study")
    grounding.run_study(out=out, overrides=SMALL_WORLD | {"seeds": [0, 1], "train.steps": 120})
    return out


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Gives the exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if "--json" in arguments else out, err

    yield run
    log.handlers.clear()  # They hold this test's standard error.
    log.setLevel(logging.NOTSET)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0].lstrip("/")
        if name.startswith("api/datasets/"):
            return self._answer_as_the_hub(name)
        name = name.rpartition("/resolve/main/")[2]
        server.requests[name] += 1
        if not (server.folder / name).is_file():
            return self.send_error(404)
        data = (server.folder / name).read_bytes()
        fault = server.faults.pop(0) if server.faults else server.lasting_fault
        if fault == "busy":
            return self.send_error(503)
        self.send_response(200)
        if fault != "cut with no length":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        replies = {None: data, "corrupt": data[:-2] + b"!!"}
        try:
            self.wfile.write(replies.get(fault, data[: len(data) // 3]))
        except ConnectionError:
            return  # The client only wanted the headers.

    def _answer_as_the_hub(self, name):
        root, inside = self.server.folder, unquote(name.partition("/tree/main")[2]).strip("/")
        if not (root / inside).is_dir():
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            return self.end_headers()
        paths = (root / inside).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        kinds = {path: "file" if path.is_file() else "directory" for path in paths}
        files = [
            {"type": kind, "path": path.relative_to(root).as_posix(), "size": path.stat().st_size, "oid": path.name}
            for path, kind in kinds.items()
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in name else {"id": name.removeprefix("api/datasets/")}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, fresh_cache):
    """Serves `folder` on loopback, also as a hub data set.

    Each of `faults` spoils one reply, and `lasting_fault` all the rest."""
    http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    http.folder, http.url = Path(tmp_path / "served"), f"http://127.0.0.1:{http.server_port}"
    http.faults, http.lasting_fault, http.requests = [], None, Counter()
    http.folder.mkdir()
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    http.shutdown()
    http.server_close()


@pytest.fixture
def hub(server, monkeypatch):
    """The server, standing in for the hub at every `hf://` address."""
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)  # Some releases ignore fsspec's settings.
    address = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address)
    monkeypatch.setattr("grounding_datasets.shards.core_count", lambda: 1)  # Other processes would ask the real hub.
    return server
