"""Downloads and checksums of pretrained models, against a mock Hugging Face server on loopback."""

import functools
import http.server
import os
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import XetDownloadError
from huggingface_hub.utils import httpx

from gsvln.shared import weights
from gsvln.shared.errors import UserError


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `{}` for every file, with one connection per request."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


def test_a_model_is_downloaded_despite_an_overflowing_etag_timeout(tmp_path):
    script = "from gsvln.shared.weights import find_files; print(find_files('a/b', ('config.json',))[0].read_text())"
    with http.server.HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert process.stdout == "{}\n", process.stderr


class DroppingHubHandler(MockHubHandler):
    """Closes every download's connection after the headers."""

    def do_GET(self):
        self.do_HEAD()


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_download_that_is_repeatedly_disconnected_is_a_user_error(hub_cache, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), DroppingHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        with pytest.raises(UserError, match=r"download of config.json of a/b failed \(RemoteProtocolError"):
            weights.find_files("a/b", ("config.json",))
        server.shutdown()


@pytest.mark.parametrize(
    "error_type",
    [httpx.ReadTimeout, httpx.ProxyError, httpx.DecodingError, httpx.InvalidURL, XetDownloadError, RuntimeError],
)
def test_every_transport_error_is_a_user_error(hub_cache, monkeypatch, error_type):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error_type("connection lost")))
    with pytest.raises(UserError, match=error_type.__name__):
        weights.find_files("a/b", ("config.json",))


def test_a_damaged_tokenizer_in_the_hub_cache_is_rejected(hub_cache):
    repository = hub_cache / f"models--{weights.MINILM.replace('/', '--')}"
    snapshot = repository / "snapshots" / weights.REVISIONS[weights.MINILM]
    snapshot.mkdir(parents=True)
    (snapshot / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"is not the pinned tokenizer\.json"):
        weights.find_files(weights.MINILM, ("tokenizer.json",), download=False)
