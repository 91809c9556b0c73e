"""Published weights and URLs, from a server on loopback."""

import contextlib
import functools
import http.server
import shutil
import socket
import socketserver
import threading

import anybatch
import pytest
import torch
from safetensors.torch import load_file

SSD = {"model": "ssd-mobilenet", "imgsz": 64, "batch": 2, "steps": 0, "eval_every": "never"}
PUBLISHED_SSD = "nvidia.box.com/shared/static/djf5w54rjvpqocsiztzaandq1m3avr7c.pth"
ZOO = "dl.fbaipublicfiles.com/detectron2"


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.asked.append(f"{self.command} {self.path}")

    def do_CONNECT(self):
        """As a proxy whose every tunnel leads back to itself."""
        self.send_response(200)
        self.end_headers()
        self.close_connection = False


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path / "served"`, as the mirror of an empty cache."""
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("ANYBATCH_MIRROR", server.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        for name in ("all_proxy", "https_proxy", "http_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def published(scenes, tmp_path_factory):
    return anybatch.train(scenes, out=tmp_path_factory.mktemp("published"), weights="none", seed=7, **SSD).last


def put(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(weights, path)


def starts_from(run, weights):
    return torch.equal(*(load_file(each)["base_net.0.0.weight"] for each in (run.last, weights)))


def test_the_default_is_downloaded_once_and_the_run_resumes_with_another_cache(
    scenes, published, server, tmp_path, monkeypatch
):
    put(published, tmp_path / "served" / PUBLISHED_SSD)
    run = anybatch.train(scenes, out=tmp_path / "run", **SSD)
    assert starts_from(run, published)
    assert 'weights = "pretrained"' in (run.path / "recipe.toml").read_text()
    anybatch.train(scenes, out=run.path, resume=True, **SSD)
    assert server.asked == [f"GET /{PUBLISHED_SSD}"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert starts_from(anybatch.train(scenes, out=run.path, resume=True, **SSD), published)


def test_a_url_goes_through_the_environments_proxy(scenes, published, server, tmp_path, monkeypatch):
    put(published, tmp_path / "served" / "own.safetensors")
    monkeypatch.setenv("HTTP_PROXY", server.url)
    run = anybatch.train(scenes, out=tmp_path / "run", weights=(url := f"{server.url}/own.safetensors"), **SSD)
    assert starts_from(run, published)
    assert f'weights = "{url}"' in (run.path / "recipe.toml").read_text()
    assert server.asked == [f"CONNECT 127.0.0.1:{server.server_port}", "GET /own.safetensors"]


class RefusingProxy(socketserver.BaseRequestHandler):
    def handle(self):
        is_socks = self.request.recv(4096).startswith(b"\x05")
        self.server.asked.append(self.server.name + " (SOCKS)" * is_socks)
        self.request.sendall(b"\x05\xff" if is_socks else b"HTTP/1.1 403 Forbidden\r\n\r\n")


@pytest.mark.parametrize(
    ("scheme", "proxies", "wanted"),
    [
        ("https", {"ALL_PROXY": "socks5", "HTTPS_PROXY": "http", "HTTP_PROXY": "http"}, "HTTPS_PROXY"),
        ("http", {"all_proxy": "socks5h", "https_proxy": "http", "http_proxy": "http"}, "http_proxy"),
        ("http", {"ALL_PROXY": "socks5h"}, "ALL_PROXY (SOCKS)"),
    ],
)
def test_the_proxy_for_the_scheme_comes_first(scenes, server, tmp_path, monkeypatch, scheme, proxies, wanted):
    with contextlib.ExitStack() as stack:
        for name, protocol in proxies.items():
            proxy = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), RefusingProxy))
            proxy.name, proxy.asked = name, server.asked
            threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
            stack.callback(proxy.shutdown)
            monkeypatch.setenv(name, f"{protocol}://me:secret@127.0.0.1:{proxy.server_address[1]}")
        # In place of the server, a port of ours that refuses connections.
        (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}/w.pt"
        with pytest.raises(anybatch.RefusedError, match="cannot download") as refusal:
            anybatch.train(scenes, out=tmp_path / "run", weights=url, **SSD)
        assert (set(server.asked), "secret" in str(refusal.value)) == ({wanted}, False)

        monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
        with pytest.raises(anybatch.RefusedError, match="404"):
            anybatch.train(scenes, out=tmp_path / "run", weights=f"{server.url}/w.pt", **SSD)


def test_a_file_that_is_put_where_the_refusal_says_is_used(scenes, published, server, tmp_path):
    with pytest.raises(anybatch.RefusedError, match=r"(?s)404.*--weights none") as refusal:
        anybatch.train(scenes, out=tmp_path / "run", **SSD)
    assert not (tmp_path / "run").exists()
    url, place = (line.strip() for line in str(refusal.value).splitlines() if line.startswith("  "))
    assert url == f"https://{PUBLISHED_SSD}"
    shutil.copy(published, place)
    assert starts_from(anybatch.train(scenes, out=tmp_path / "run", **SSD), published)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"model": "yolov8s"}, "github.com/ultralytics/assets/releases/download/v8.4.0/yolov8s.pt"),
        ({"model": "faster-rcnn"}, f"{ZOO}/COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl"),
        ({"model": "faster-rcnn", "weights": "imagenet"}, f"{ZOO}/ImageNetPretrained/MSRA/R-50.pkl"),
        ({"model": "faster-rcnn", "weights": "detectron2://a/b.pkl"}, f"{ZOO}/a/b.pkl"),
    ],
)
def test_each_model_asks_for_its_own_tools_file(scenes, server, tmp_path, options, path):
    with pytest.raises(anybatch.RefusedError, match=f"https://{path}"):
        anybatch.train(scenes, out=tmp_path / "run", **options)
    assert server.asked == [f"GET /{path}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "yolov8n", "weights": "imagenet"}, "none are published for yolov8n"),
        ({"backbone": "resnet18", "weights": "coco"}, "none are published for faster-rcnn on resnet18"),
        ({"weights": "s3://bucket/model.pt"}, "cannot be downloaded"),
    ],
)
def test_weights_that_nobody_publishes_are_refused(scenes, server, tmp_path, options, message):
    with pytest.raises(anybatch.RefusedError, match=message):
        anybatch.train(scenes, out=tmp_path / "run", **options)
    assert server.asked == []


def test_planning_downloads_nothing(scenes, server):
    assert "whole" in anybatch._engine.call(["plan", str(scenes), "--model=ssd-mobilenet", "--imgsz=64", "--batch=1"])
    assert server.asked == []
