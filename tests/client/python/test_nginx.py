"""Both clients, through deploy/nginx.conf, to two servers."""

import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import layertap
import numpy as np
import pytest
from harness import ROOT, STREAM, Doomed, assert_close, await_true, harvest, self_sign

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")

TOKEN = "0123456789abcdef"
DATASET = np.random.default_rng(0).integers(1, 300, (48, 12))
# These default to 60 s. Shortened here, they show at once if the configuration leaves one as it is.
HASTY = ["grpc_read_timeout", "grpc_send_timeout", "client_body_timeout", "send_timeout"]


class Proxy:
    def __init__(self, folder, servers):
        self.servers, self.folder = servers, folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self_sign(folder, "server")
        site = (ROOT / "deploy/nginx.conf").read_text()
        for theirs, ours in {
            "127.0.0.1:50051;": f"{servers[0].address};",
            "127.0.0.1:50052;": f"{servers[1].address};",
            "listen 50443": f"listen {self.address}",
            "/etc/layertap/cert.pem": "server.pem",
            "/etc/layertap/key.pem": "server.key",
        }.items():
            assert theirs in site
            site = site.replace(theirs, ours)
        settings = [f"{name} 200ms;" for name in HASTY]
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"):
            settings.append(f"{kind}_temp_path temporary;")
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {' '.join(settings)}\n{site}}}"
        )
        self.process = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        await_true(lambda: (folder / "nginx.pid").exists() or self.process.poll() is not None)

    def connect(self, **options):
        """The timeout comes before the first ping, which would set a stuck call going again."""
        trust = {"tls_ca": self.folder / "server.pem", "tls_name": "server.test"}
        return layertap.connect(self.address, **trust, timeout=15, **{"token": TOKEN, **options})

    def flags(self):
        trust = [f"--tls-ca={self.folder}/server.pem", "--tls-name=server.test"]
        return [f"--server={self.address}", f"--token-file={self.folder}/tokens", *trust]


@pytest.fixture
def proxy(request, start, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN)
    servers = [
        start(f"--token-file={tmp_path}/tokens", "--max-unsent-bytes=1MiB") for _ in range(2)
    ]
    if hasattr(request, "param"):
        servers[1] = Doomed(servers[1], request.param)
    running = Proxy(tmp_path, servers)
    yield running
    running.process.kill()
    running.process.wait()


def test_calls_are_spread_and_tokens_checked(proxy, model):
    remote = proxy.connect()
    assert np.array_equal(remote.capture(DATASET, STREAM, batch=4), model.capture(DATASET, STREAM))
    streamed = [token.id for token in remote.stream([5, 6], 8, ignore_eos=True)]
    assert streamed == [token.id for token in model.generate([5, 6], 8, ignore_eos=True).generated]
    with pytest.raises(layertap.AuthenticationError):
        proxy.connect(token=TOKEN[::-1])
    assert all(len(server.traces()) >= 6 for server in proxy.servers)


def test_large_messages_and_kept_operands(proxy, expected):
    remote = proxy.connect()
    w = np.random.default_rng(1).normal(size=(32, 1 << 16)).astype(np.float32)
    found = remote.capture(expected.prefixes, f"{STREAM}[-1]", "x @ w", w=w, batch=1)
    assert_close(found, expected[STREAM] @ w)
    for server in proxy.servers:
        assert sum(entry["received_bytes"] for entry in server.traces()) < 1.1 * w.nbytes


def test_a_long_list_of_missing_operands(proxy):
    operands = {f"w{i}": np.full(1 << 16, i, np.float32) for i in range(64)}
    captures = {f"of_{name}": f"max({name}) + 0 * logits[-1, 0]" for name in operands}
    result = proxy.connect().trace([[5]], captures, operands=operands)[0]
    assert [float(result[name]) for name in captures] == list(range(64))


def test_a_call_may_be_silent_for_long(proxy, expected):
    remote = proxy.connect(retries=0)
    with ThreadPoolExecutor() as pool:
        for server in proxy.servers:
            server.process.send_signal(signal.SIGSTOP)
        call = pool.submit(remote.capture, expected.text, STREAM)
        time.sleep(0.5)
        for server in proxy.servers:
            server.process.send_signal(signal.SIGCONT)
    assert_close(call.result(), expected[STREAM])


def test_a_stream_comes_as_it_is_made_and_can_be_cancelled(proxy):
    wide = {"captures": layertap.Capture(f"{STREAM}[-1:]", "x @ w"), "ignore_eos": True}
    with proxy.connect().stream([5], 250, **wide, w=np.ones((32, 1 << 17), np.float32)) as stream:
        next(stream)
    (cancelled,) = [
        entry
        for server in proxy.servers
        for entry in server.traces()
        if entry["code"] != "NOT_FOUND"
    ]
    assert cancelled["code"] == "CANCELLED"
    assert cancelled["sent_bytes"] < 200 * 4 << 17


@pytest.mark.parametrize("proxy", [10_000], indirect=True)
def test_a_server_dies_under_a_harvest(proxy, model, tmp_path):
    found = harvest(DATASET, tmp_path / "proxied", *proxy.flags())
    assert proxy.servers[1].dead
    assert found == harvest(DATASET, tmp_path / "whole", f"--server={model.address}")


@pytest.mark.parametrize("proxy", [10_000], indirect=True)
def test_a_server_dies_under_python(proxy, model):
    found = proxy.connect().capture(DATASET, STREAM, batch=4)
    assert proxy.servers[1].dead
    assert np.array_equal(found, model.capture(DATASET, STREAM))
