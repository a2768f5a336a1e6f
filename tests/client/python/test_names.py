"""Both clients, given one host name for several servers, and a hosts file of their own."""

import queue
import signal
import subprocess
import sys
import threading

import grpc
import layertap
import numpy as np
import pytest
from harness import STREAM, Doomed, await_true, harvest
from layertap import _wire

DATASET = np.random.default_rng(0).integers(1, 300, (96, 12))
CAPTURE = f"""
import sys, layertap, numpy as np
model = layertap.connect(sys.argv[1], retries=int(sys.argv[2]))
np.save(sys.argv[3], model.capture({DATASET.tolist()}, "{STREAM}", batch=2))
"""


@pytest.fixture
def named(tmp_path):
    """A command's prefix, under which replicas.test has three addresses."""
    hosts = tmp_path / "hosts"
    hosts.write_text("".join(f"127.0.0.{last} replicas.test\n" for last in (1, 2, 3)))
    enter = 'mount --bind "$0" /etc/hosts && exec env RESOLV_MULTI=on no_proxy=.test "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", enter, hosts]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("only root can make a mount namespace here")
    return prefix


@pytest.fixture(params=["command", "python"])
def compare(request, named, model, tmp_path):
    """Checks that the dataset gives the same bytes through the name as from one server."""

    def by_command(port, retries):
        flags = f"--server=replicas.test:{port}", f"--retries={retries}"
        found = harvest(DATASET, tmp_path / "named", *flags, through=named)
        assert found == harvest(DATASET, tmp_path / "whole", f"--server={model.address}")

    def by_python(port, retries):
        words = [f"replicas.test:{port}", str(retries), tmp_path / "named.npy"]
        subprocess.run([*named, sys.executable, "-c", CAPTURE, *words], check=True, timeout=60)
        assert np.load(words[2]).tobytes() == model.capture(DATASET, STREAM).tobytes()

    return by_command if request.param == "command" else by_python


@pytest.fixture
def pair(start):
    first = start()
    port = int(first.address.rpartition(":")[2])
    return port, [first, start(listen=f"127.0.0.2:{port}")]


def test_a_replica_dies_midway(start, pair, compare):
    port, servers = pair
    third = start()
    with grpc.insecure_channel(third.address, [("grpc.enable_http_proxy", 0)]) as channel:
        described = len(channel.unary_unary(_wire.SERVICE + "Describe")(b""))
    doomed = Doomed(third, described + 8000, ("127.0.0.3", port))

    # Otherwise the two can finish the dataset before the client has connected to the third.
    def resume_once_it_is_dead():
        try:
            await_true(lambda: doomed.dead)
        finally:
            for server in servers:
                server.process.send_signal(signal.SIGCONT)

    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
    threading.Thread(target=resume_once_it_is_dead).start()
    compare(port, retries=4)
    assert doomed.dead
    assert all(server.traces() for server in servers)


def test_a_draining_replica_is_passed_by(start, pair, compare):
    port, _ = pair
    draining = start(listen=f"127.0.0.3:{port}")
    with grpc.insecure_channel(draining.address, [("grpc.enable_http_proxy", 0)]) as channel:
        messages = queue.SimpleQueue()
        call = channel.stream_stream(_wire.SERVICE + "TraceUpload")(iter(messages.get, None))
        channel.unary_unary(_wire.SERVICE + "Describe")(b"")
        draining.process.terminate()
        await_true(lambda: any(entry["event"] == "draining" for entry in draining.events()))
        compare(port, retries=0)
        assert call.running()
        messages.put(None)
    assert not [entry for entry in draining.events() if entry.get("code") == "UNAVAILABLE"]


def test_clients_reconnect_when_asked_and_lose_no_call(start, model):
    server = start("--reconnect-seconds=1")
    remote = layertap.connect(server.address)
    w = np.ones((32, 1 << 17), np.float32)
    wide = {"captures": layertap.Capture(f"{STREAM}[-1:]", "x @ w"), "ignore_eos": True, "w": w}
    with remote.stream([5], 100, **wide) as stream:  # too large to be sent before it is read
        next(stream)

        def has_reconnected():
            remote.tokenize("a")
            return len({entry["peer"] for entry in server.events() if "peer" in entry}) > 1

        await_true(has_reconnected)
        assert not [entry for entry in server.events() if entry.get("generated_tokens")]
        assert stream.result().text == model.generate([5], 100, ignore_eos=True).text
