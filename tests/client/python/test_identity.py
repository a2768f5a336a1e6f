"""No result holds two models' rows, and each says whose it holds."""

import json
import pickle
import shutil
import subprocess

import layertap
import numpy as np
import pytest
from harness import FIXTURE, ROOT, STREAM, assert_close, harvest, scripted
from layertap import Capture
from safetensors.numpy import load_file, save_file

DATASET = np.random.default_rng(0).integers(1, 300, (24, 4))
METRIC = "logits[-1, 5]"
SAME_NAME = "--model-name=ours"


@pytest.fixture(scope="module")
def trained_further(tmp_path_factory):
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("later") / "gpt2")
    file = folder / "model.safetensors"
    save_file({name: 1.5 * tensor for name, tensor in load_file(file).items()}, file)
    return folder


def test_replicas_of_one_name_do_not_mix(start, trained_further):
    ours = start(SAME_NAME)
    for other in (start(SAME_NAME, model=trained_further), start(SAME_NAME, "--dtype=bfloat16")):
        both = layertap.connect([ours.address, other.address])
        for options in ({}, {"reduce": "mean"}):
            with pytest.raises(layertap.RequestError, match="fingerprint"):
                both.capture(DATASET, STREAM, batch=2, **options)


def test_every_call_refuses_other_weights_after_a_restart(start, trained_further, expected):
    server = start(SAME_NAME)
    model = layertap.connect(server.address, retries=8)
    saved = pickle.dumps(model)

    def restart(folder):
        nonlocal server
        server.kill()
        server = start(SAME_NAME, model=folder, listen=server.address)

    def restart_midway(done, _):
        if done == 2:
            restart(trained_further)

    restart(FIXTURE)
    assert_close(model.capture(expected.ids, STREAM), expected[STREAM])
    for call in (
        lambda: model.capture(DATASET, STREAM, batch=2, progress=restart_midway),
        lambda: model.tokenize("one"),
        lambda: model.dry_run([1], STREAM),
        lambda: list(model.stream([1])),
        lambda: model.capture([1], STREAM, "x @ w", w=np.ones((32, 4096))),
        lambda: pickle.loads(saved).capture([1], STREAM),
    ):
        with pytest.raises(layertap.RequestError, match="fingerprint"):
            call()
    assert layertap.connect(server.address).description.fingerprint != model.description.fingerprint


def test_a_server_that_ignores_the_fingerprint_is_not_believed():
    events = [{"finish": {"reason": 1}}, {"usage": {}}]
    with (
        scripted(lambda *_: events, {"fingerprint": "first"}) as model,
        pytest.raises(layertap.RequestError, match="fingerprint 'first'"),
    ):
        model.trace([1])


def test_every_result_has_the_fingerprint(model, tmp_path):
    captures = [Capture(STREAM, name="rows"), Capture(STREAM, name="sum", reduce="sum")]
    trace = model.trace([[1], [2]], captures, batch=1)
    pictures = [
        model.lens([1]),
        model.attention([1]),
        model.patch([1], [2], "layers.{layer}.layer_output", metric=METRIC),
    ]
    results = [
        *(trace, trace[0], trace[0]["rows"], trace.stack("rows"), trace.reduced["sum"]),
        model.capture([[1], [2]], STREAM, reduce="top", k=1, batch=1).runs,
        model.generate([1], 1),
        model.stream([1], 1).result(),
        next(model.each([[1]])),
        model.score([[1]], [2]),
        *pictures,
    ]
    fingerprint = model.description.fingerprint
    assert fingerprint and [each.fingerprint for each in results] == [fingerprint] * len(results)
    for picture, name in zip(pictures, ["a.svg", "b.html", "c.svg"], strict=True):
        picture.save(tmp_path / name)
        assert fingerprint in (tmp_path / name).read_text()


def test_traces_of_two_models_are_not_stacked(model, start):
    trace = model.trace([1], STREAM)
    trace += layertap.connect(start("--dtype=bfloat16").address).trace([1], STREAM)
    with pytest.raises(ValueError, match="different models"):
        trace.stack(STREAM)


def test_the_commands_files_say_their_model(model, start, tmp_path):
    for words in (["trace", f"--capture={STREAM}"], ["lens"]):
        flags = [f"--server={model.address}", f"--out={tmp_path}/out.safetensors"]
        subprocess.run(["layertap", *words, "one two", *flags], check=True, capture_output=True)
        file = layertap.load(tmp_path / "out.safetensors")
        assert file.fingerprint == model.description.fingerprint

    for name, address in [("ours", model.address), ("other", start("--dtype=bfloat16").address)]:
        harvest(DATASET, tmp_path / name, f"--server={address}", "--shard-size=4KiB")
    found = {shard.fingerprint for shard in layertap.shards(tmp_path / "ours")}
    assert found == {model.description.fingerprint}
    last = json.loads((tmp_path / "ours/harvest.json").read_text())["shards"][-1]
    shutil.copy(tmp_path / "other" / last, tmp_path / "ours" / last)
    with pytest.raises(ValueError, match=f"{last} has the rows of another model"):
        list(layertap.shards(tmp_path / "ours"))


def test_the_first_releases_files_open_whole_without_one():
    released = ROOT / "tests/client/released"
    shards = sorted(released.glob("harvest-1/*.safetensors"))
    files = sorted(released.glob("*.safetensors"))
    loaded = [*layertap.shards(released / "harvest-1"), *map(layertap.load, files)]
    assert len(loaded) == 5
    for tensors, file in zip(loaded, shards + files, strict=True):
        assert tensors.fingerprint == ""
        np.testing.assert_equal(tensors, load_file(file))


def test_the_model_in_the_environment_is_the_one_that_answers(start, monkeypatch):
    address = start().address
    monkeypatch.setenv("LAYERTAP_ADDRESS", address)
    monkeypatch.setenv("LAYERTAP_MODEL", str(ROOT / "tests/fixtures/llama"))
    with pytest.raises(layertap.RequestError, match="llama"):
        layertap.connect()
    assert layertap.connect(address).description.family == "gpt2"
    assert layertap.connect(model=str(FIXTURE)).description.family == "gpt2"
    monkeypatch.setenv("LAYERTAP_MODEL", str(FIXTURE))
    assert layertap.connect().description.family == "gpt2"


def test_the_command_gives_prompts_the_same_seeds(model):
    for seed in (7, 2**64 - 1):
        words = ["generate", "one", "one", "one", "-n", "6", "--temperature=2", f"--seed={seed}"]
        printed = subprocess.check_output(["layertap", *words, "--json", "-s", model.address])
        runs = json.loads(printed)["runs"]
        ours = model.generate(["one"] * 3, 6, temperature=2, seed=seed)
        assert [int(run["seed"]) for run in runs] == [result.seed for result in ours]
        assert [run["text"] for run in runs] == [result.text for result in ours]
