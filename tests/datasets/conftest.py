"""A loopback server that stands in for every publisher, so that no test reaches the network."""

import gzip
import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from basinscope.datasets.sources import DOWNLOADS, Download


class Publisher(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.cut_off = {}, [], False

    def publish(self, dataset, filename, content, unpacked):
        self.files[f"/{filename}"] = content
        DOWNLOADS[dataset].append(
            Download(
                f"http://127.0.0.1:{self.server_port}/{filename}",
                f"md5:{hashlib.md5(content).hexdigest()}",
                {name: len(data) for name, data in unpacked.items()},
            )
        )

    def plain(self, dataset, name, data):
        self.publish(dataset, name, data, {name: data})

    def gzipped(self, dataset, name, data):
        self.publish(dataset, f"{name}.gz", gzip.compress(data), {name: data})

    def tarred(self, dataset, files, extra=()):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for member in extra:
                archive.addfile(member, io.BytesIO())
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        self.publish(dataset, "archive.tar.gz", buffer.getvalue(), files)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if (content := self.server.files.get(self.path)) is None:
            return  # Hangs up without a word, like a network that is down.
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if self.server.cut_off else content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BASINSCOPE_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in DOWNLOADS:
        monkeypatch.setitem(DOWNLOADS, name, [])
    return tmp_path / "cache"


@pytest.fixture
def publisher():
    with Publisher() as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()
