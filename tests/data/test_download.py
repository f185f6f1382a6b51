import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from timm_lipshift.data import load_splits
from timm_lipshift.data.readers import download
from timm_lipshift.errors import InputError


def tiny_archive():
    records = bytes([0, 0] + [7] * 3072 + [0, 1] + [9] * 3072)
    files = {"train.bin": records, "test.bin": records, "fine_label_names.txt": b"a\nb\n"}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


ARCHIVE = tiny_archive()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.fault == "missing":
            return self.send_error(404)
        if self.server.fault == "stall":
            return self.server.finished.wait(5)
        self.send_response(200)
        self.send_header("Content-Length", str(len(ARCHIVE)))
        self.end_headers()
        self.wfile.write({"cut": ARCHIVE[:50], "wrong": ARCHIVE[::-1]}.get(self.server.fault, ARCHIVE))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault, server.finished = 0, None, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/set.tar.gz"
        archive = download.Archive(url, hashlib.md5(ARCHIVE).hexdigest())
        monkeypatch.setitem(download.ARCHIVES, "cifar100", archive)
        monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield server
        server.finished.set()
        server.shutdown()


def test_downloads_once_and_again_after_damage(server, tmp_path):
    for _ in range(2):
        assert load_splits("cifar100").test.images[:, 0, 0, 0].tolist() == [7, 9]
    assert server.requests == 1
    cached = tmp_path / "cache/set.tar.gz"
    cached.write_bytes(b"damaged")
    load_splits("cifar100")
    assert cached.read_bytes() == ARCHIVE
    assert list(cached.parent.iterdir()) == [cached]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("missing", "404"), ("stall", "timed out"), ("cut", "IncompleteRead"), ("wrong", "checksum")],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(server, tmp_path, monkeypatch, fault, cause):
    server.fault = fault
    if fault == "stall":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match=f"{cause}.*local copy, save the archive as .*set.tar.gz"):
        load_splits("cifar100")
    assert not list((tmp_path / "cache").iterdir())


def test_an_unusable_cache_is_named(server, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="Set LIPSHIFT_DATA"):
        load_splits("cifar100")
