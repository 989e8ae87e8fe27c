"""`gsvln download`, against a loopback HTTP server."""

import functools
import http.server
import io
import tarfile
import threading
from dataclasses import replace

import pytest

from gsvln.jobs import download

FILES = {"REVERIE_train.json": b"[1]", "BBox/scan_view.json": b"{}"}


@pytest.fixture
def download_archive(tmp_path, monkeypatch, gsvln):
    bundle = replace(download.BUNDLES["reverie"], checksum=download.compute_checksum(FILES))
    monkeypatch.setitem(download.BUNDLES, "reverie", bundle)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = tmp_path / "served" / bundle.repository / "archive" / f"{bundle.commit}.tar.gz"
    path.parent.mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")

    def run_download(files, truncated_size=None):
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"repository-commit/{bundle.source_directory}/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        path.write_bytes(path.read_bytes()[:truncated_size])
        mirror = f"http://127.0.0.1:{server.server_port}"
        return gsvln("download", "--data", tmp_path / "data", "--parts=reverie", "--mirror", mirror)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run_download
        server.shutdown()


def read_data_files(tmp_path):
    paths = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    return {str(path.relative_to(tmp_path / "data" / "annotations")): path.read_bytes() for path in paths}


def test_only_the_bundles_files_are_extracted(download_archive, tmp_path):
    status, output, _ = download_archive(FILES | {"train_vocab.txt": b"a", "../../../../escape.json": b"b"})
    assert status == 0
    assert read_data_files(tmp_path) == FILES
    assert "Matterport" in output
    assert "PREVALENT" in output


def test_complete_files_are_not_downloaded_again(download_archive):
    download_archive(FILES)
    status, _, messages = download_archive({})
    assert status == 0
    assert "GET" not in messages


@pytest.mark.parametrize(
    ("files", "truncated_size", "message"),
    [(FILES | {"REVERIE_train.json": b"[2]"}, None, "fails its checksum"), (FILES, 90, "could not be read")],
)
def test_a_modified_or_truncated_archive_writes_nothing(download_archive, tmp_path, files, truncated_size, message):
    status, _, messages = download_archive(files, truncated_size)
    assert status == 1
    assert message in messages
    assert not read_data_files(tmp_path)


def test_a_modified_local_file_is_neither_replaced_nor_mixed(download_archive, tmp_path):
    (tmp_path / "data" / "annotations").mkdir(parents=True)
    (tmp_path / "data" / "annotations" / "REVERIE_train.json").write_text("[2]")
    assert "is not the published file" in download_archive(FILES)[2]
    assert read_data_files(tmp_path) == {"REVERIE_train.json": b"[2]"}


def test_the_pinned_checksums_are_those_of_the_real_files(samples, gsvln, tmp_path):
    parts = ["--parts", *download.BUNDLES, "--mirror", tmp_path.as_uri()]
    assert gsvln("download", "--data", samples / "vln", *parts)[0] == 0


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n\x1f\x8b\x08",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n\x1f\x8b\x08",
        b"HTTP/1.1 200 OK\r\n\r\n\x1f\x8b\x08\x04\0\0\0\0\0\0",
    ],
    ids=["before the headers", "in the body", "in a chunk", "in the gzip header"],
)
def test_a_dropped_connection_is_reported_and_leaves_no_file(gsvln, tmp_path, monkeypatch, response):
    class DroppingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(response)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), DroppingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}"
        status, _, messages = gsvln("download", "--data", tmp_path / "data", "--parts=graphs", "--mirror", mirror)
        server.shutdown()
    assert status == 1
    assert "could not be read" in messages
    assert not read_data_files(tmp_path)
