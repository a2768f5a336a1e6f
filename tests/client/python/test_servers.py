import itertools
import socket
from contextlib import ExitStack
from pathlib import Path

import layertap
import numpy as np
import pytest
from harness import FIXTURE, ROOT, STREAM, assert_close, self_sign

DATASET = np.random.default_rng(0).integers(1, 300, (120, 12))


def test_replicas_share_a_dataset(start, model):
    servers = [start() for _ in range(3)]
    replicas = layertap.connect([server.address for server in servers])
    assert np.array_equal(replicas.capture(DATASET, STREAM), model.capture(DATASET, STREAM))
    runs = [sum(entry["runs"] for entry in server.traces()) for server in servers]
    assert sum(runs) == len(DATASET)
    assert sum(map(bool, runs)) >= 2


def test_the_addresses_of_one_name_are_replicas(start, model, monkeypatch):
    monkeypatch.setattr(layertap._connection, "is_this_machine", lambda _: True)
    first = start()
    port = first.address.rpartition(":")[2]
    second = start(listen=f"127.0.0.2:{port}")
    # gRPC's ipv4: scheme resolves to a list, as a name with several records does.
    settings = layertap._connection.Settings((f"ipv4:{first.address},{second.address}",), retries=4)
    both = layertap.Model(settings, ExitStack(), None)
    wanted = model.capture(DATASET, STREAM)
    assert np.array_equal(both.capture(DATASET, STREAM, batch=2), wanted)
    assert second.traces()
    assert np.array_equal(both.capture(DATASET, STREAM, batch=20), wanted)
    assert first.traces()


def test_a_replica_killed_midway_loses_nothing(start, model):
    servers = [start() for _ in range(3)]
    replicas = layertap.connect(", ".join(server.address for server in servers))
    seen = []

    def progress(done, total):
        seen.append((done, total))
        if done == 12:
            servers[1].kill()

    acts = replicas.capture(DATASET, STREAM, batch=4, progress=progress)
    assert np.array_equal(acts, model.capture(DATASET, STREAM))
    assert seen == [(done, 120) for done in range(4, 121, 4)]


def test_another_model_is_refused(start):
    ours, other = start(), start(model=ROOT / "tests/fixtures/llama")
    with pytest.raises(layertap.RequestError, match="llama"):
        layertap.connect([ours.address, other.address]).capture(DATASET, STREAM, batch=4)
    with pytest.raises(layertap.RequestError, match="llama"):
        layertap.connect(other.address, model=str(FIXTURE))


def test_a_dead_server(start):
    server = start()
    server.kill()
    with pytest.raises(layertap.UnavailableError, match=server.address):
        layertap.connect(server.address, retries=1)


def test_a_job_is_split_to_fit_the_limits(start, model):
    limited = layertap.connect(start("--max-runs=16", "--max-request-tokens=100").address)
    assert np.array_equal(limited.capture(DATASET, STREAM), model.capture(DATASET, STREAM))
    with pytest.raises(layertap.LimitError, match="100"):
        limited.capture([[1] * 101] * 4, STREAM)


def test_each_reads_a_dataset_as_it_goes(model, expected, capsys):
    endless = itertools.cycle(expected.prefixes)
    results = model.each(endless, f"{STREAM}[-1]", batch=2, progress=True)
    for row, result in zip(expected[STREAM], results, strict=False):
        assert_close(result[f"{STREAM}[-1]"], row)
    results.close()
    assert "4 runs" in capsys.readouterr().err


def test_a_large_operand_is_sent_once(start, expected):
    server = start("--max-request-bytes=1MiB")
    remote = layertap.connect(server.address)
    w = np.random.default_rng(1).normal(size=(32, 20000)).astype(np.float32)
    for sign in (1, 1, -1):
        found = remote.capture(
            expected.prefixes, f"{STREAM}[-1]", "max(x @ w)", w=sign * w, batch=1
        )
        assert_close(found, (expected[STREAM] @ (sign * w)).max(-1))
    received = sum(entry["received_bytes"] for entry in server.traces())
    assert 2 * w.nbytes < received < 2.1 * w.nbytes


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client"):
        self_sign(folder, name)
    return folder


def test_mutual_tls(start, keys, expected):
    address = start(
        f"--tls-cert={keys}/server.pem",
        f"--tls-key={keys}/server.key",
        f"--tls-client-ca={keys}/client.pem",
    ).address
    trust = {"tls_ca": keys / "server.pem", "tls_name": "server.test", "retries": 0}
    identity = {"tls_cert": keys / "client.pem", "tls_key": keys / "client.key"}
    secure = layertap.connect(address, **trust, **identity)
    assert_close(secure.capture(expected.text, STREAM), expected[STREAM])

    for wrong in ({"tls_name": "other.test"}, {"tls_ca": None}, dict.fromkeys(identity)):
        with pytest.raises(layertap.UnavailableError):
            layertap.connect(address, **trust | identity | wrong)
    for name, words in (("tls_key", "is not the key of"), ("tls_ca", "holds no certificate")):
        with pytest.raises(ValueError, match=words):
            layertap.connect(address, **trust | identity | {name: keys / "server.key"})


def test_tokens(start, tmp_path, monkeypatch):
    secret, file = "0123456789abcdef0123456789abcdef", tmp_path / "token"
    file.write_text(secret)
    monkeypatch.setenv("LAYERTAP_ADDRESS", start(f"--token-file={file}").address)
    for wrong in (None, secret[::-1]):
        with pytest.raises(layertap.AuthenticationError, match="LAYERTAP_TOKEN"):
            layertap.connect(token=wrong)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "saved").write_text(f"{secret}\r\n", encoding)
        assert layertap.connect(token_file=tmp_path / "saved").description.layers == 4
    (tmp_path / "blank").write_text("")
    with pytest.raises(ValueError, match=r"token_file: .*blank has no token"):
        layertap.connect(token_file=tmp_path / "blank")
    monkeypatch.setenv("LAYERTAP_TOKEN", secret)
    assert layertap.connect().capture([1], STREAM).shape == (1, 32)

    monkeypatch.setattr(layertap._security, "is_this_machine", lambda _: False)
    with pytest.raises(ValueError, match="unencrypted"):
        layertap.connect()
    assert layertap.connect(allow_plaintext=True).description.layers == 4


def test_which_addresses_are_this_machine():
    is_this_machine = layertap._security.is_this_machine
    assert all(map(is_this_machine, ["localhost:1", "127.0.0.9:1", "[::1]:1", "unix:/a"]))
    assert not any(map(is_this_machine, ["localhost.test:1", "127.test:1", "192.0.2.1:1"]))


@pytest.mark.parametrize("address", ["localhost", "http://localhost:1", "localhost:0", "unix:"])
def test_what_is_no_address(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        layertap.connect(address)


def test_a_private_server_that_cannot_start(tmp_path):
    with pytest.raises(layertap.ServeError, match=r"config\.json") as failure:
        layertap.serve(tmp_path)
    assert failure.value.status == 3
    with pytest.raises(layertap.ServeError, match="PATH"):
        layertap.serve(FIXTURE, program=tmp_path / "absent")


def test_a_private_server_ends_with_its_model():
    model = layertap.serve(FIXTURE, device="cpu")
    folder = Path(model.address.removeprefix("unix:")).parent
    assert folder.stat().st_mode & 0o077 == 0
    stream = model.stream([1], 3, ignore_eos=True)
    del model
    assert len(list(stream)) == 3
    del stream
    assert not folder.exists()


def test_a_proxy_in_the_environment_is_not_used_for_this_machine(start, monkeypatch):
    server = start()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert layertap.connect(server.address).capture(DATASET[:1], STREAM).shape[0] == 1
