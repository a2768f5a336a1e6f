"""The scaled types. generators/scaled.py says what torchao and ml_dtypes put in the file."""

import json
import random
import subprocess

import layertap
import numpy as np
import pytest
from harness import FIXTURE, ROOT, STREAM, assert_close
from layertap import Layout, Operand
from layertap._scaled import _E2M1, _E4M3, _E8M0_VALUES, FORMATS
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

STORED = load_file(ROOT / "tests/engine/base/scaled.safetensors")
X = STORED["x"]
every_format = pytest.mark.parametrize("dtype", FORMATS)


def rounded(values, dtype):
    """Each row as a tensor of its own."""
    rows = np.asarray(values).reshape(-1, values.shape[-1])
    return FORMATS[dtype].decode(b"".join(map(FORMATS[dtype].encode, rows)), values.shape)


def echo(model, operand, expr="w"):
    return model.capture([1], expr=expr, operands={"w": operand})


def test_every_code_and_its_rounding():
    assert_array_equal(_E8M0_VALUES, STORED["e8m0.values"])
    for name, element in (("e4m3", _E4M3), ("e2m1", _E2M1)):
        assert_array_equal(element.values, STORED[f"{name}.values"])
        assert_array_equal(element.encode(STORED[f"{name}.probes"]), STORED[f"{name}.codes"])


@every_format
def test_the_codec_is_torchaos(dtype):
    assert Operand(X[: STORED[f"{dtype}.plain.rows"]], dtype)._data == bytes(
        STORED[f"{dtype}.plain.data"]
    )
    values = STORED[f"{dtype}.in_rows.values"]
    assert_array_equal(FORMATS[dtype].decode(STORED[f"{dtype}.in_rows.data"], (4, 135)), values)


@every_format
def test_a_capture_is_its_floats_rounded(model, expected, dtype):
    for path, expr in (
        ("layers.*.layer_output", None),
        ("logits", None),
        ("logits[-1]", "x * 1e-36"),
        ("layers.1.self_attn.attention_probabilities", None),
    ):
        wide = model.capture(expected.text, path, expr)
        narrow = model.capture(expected.text, path, expr, dtype=dtype)
        assert narrow.dtype == np.float32
        assert_array_equal(narrow, rounded(wide, dtype))
        assert not np.array_equal(narrow, wide)
    assert model.capture(expected.text, "logits[3:3]", dtype=dtype).shape == (0, 331)
    assert model.capture(expected.text, "logits", "x[:, 0:0]", dtype=dtype).shape == (11, 0)


def test_a_row_may_span_responses(model):
    operands = {"w": np.linspace(-3, 5, 400_001, dtype=np.float32)}
    wide, narrow = (
        model.capture([5, 6, 7], "logits", "x[:, 0:1] * w", dtype=dtype, operands=operands)
        for dtype in ("float32", "mxfp8")
    )
    assert_array_equal(narrow, rounded(wide, "mxfp8"))


def test_what_is_not_finite_spoils_no_other_element(model):
    w = np.ones(40, np.float32)
    w[35] = -np.inf
    for dtype in ("mxfp8", "fp8_row"):
        got = model.capture([1], expr="w", dtype=dtype, operands={"w": w})
        assert list(np.flatnonzero(np.isnan(got))) == [35]
        assert_close(got[:32], w[:32])
    for dtype in ("mxfp4", "nvfp4"):
        with pytest.raises(layertap.LayertapError, match="not finite"):
            model.capture([1], expr="w", dtype=dtype, operands={"w": w})
        with pytest.raises(layertap.LayertapError, match="not finite"):
            model.capture([1, 2], "layers.0.self_attn.attention_scores", dtype=dtype)


@every_format
def test_the_server_reads_an_operand_as_torchao_does(model, dtype):
    operand = Operand(X[: STORED[f"{dtype}.plain.rows"]], dtype)
    assert_array_equal(echo(model, operand, "w[-4:]"), STORED[f"{dtype}.plain.values"])


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_swizzled_scales(model, dtype):
    rows, data = int(STORED[f"{dtype}.swizzled.rows"]), STORED[f"{dtype}.swizzled.data"]
    codes, scales, outer = data[: rows * 68].reshape(rows, 68), data[rows * 68 :], None
    if dtype == "nvfp4":
        scales, outer = scales[:-4], np.frombuffer(scales[-4:].tobytes(), "<f4")[0]
    operand = Operand.scaled(dtype, codes, scales, outer=outer, swizzled=True)
    assert_array_equal(echo(model, operand, "w[-4:, :135]"), STORED[f"{dtype}.swizzled.values"])


@every_format
def test_a_kept_operand_multiplies_as_its_values_do(model, expected, dtype):
    generator = np.random.default_rng(1)
    for shape, expr in (((32, 17001), "x @ w"), ((17001, 32), "x @ w.T")):
        operand = Operand(generator.normal(size=shape), dtype)
        assert operand._digest
        product, values = (
            model.capture(expected.text, STREAM, one, operands={"w": operand})
            for one in (expr, "w")
        )
        assert_close(product, expected[STREAM] @ (values if shape[0] == 32 else values.T))
        operand._digest = b""  # so that it goes inline
        assert_array_equal(values, echo(model, operand))


def test_a_scaled_operand_steers(model, expected):
    v = Operand(expected.v, "mxfp4")
    narrow, wide = (
        model.capture(expected.text, "logits", edits={STREAM: "x + w"}, operands={"w": w})
        for w in (v, rounded(expected.v, "mxfp4"))
    )
    assert_array_equal(narrow, wide)
    assert np.abs(narrow - expected["logits"]).max() > 0.01


def test_operands_that_are_refused(model):
    codes, scales = np.zeros((4, 64), np.uint8), np.full((4, 2), 127, np.uint8)
    for error, words, make in (
        (ValueError, "infinity or NaN", lambda: Operand([1, np.inf], "mxfp8")),
        (ValueError, "dtype is one of mxfp8", lambda: Operand([1], "fp8")),
        (ValueError, r"shape \(4, 2\), and not", lambda: Operand.scaled("mxfp8", codes, scales.T)),
        (ValueError, "padded", lambda: Operand.scaled("mxfp8", codes, scales, swizzled=True)),
        (ValueError, "no outer", lambda: Operand.scaled("mxfp8", codes, scales, outer=2)),
        (TypeError, "uint8 or float8_e8m0", lambda: Operand.scaled("mxfp8", codes, scales / 1)),
        (TypeError, "must be floats", lambda: Operand.scaled("fp8_row", codes, scales)),
    ):
        with pytest.raises(error, match=words):
            make()
    for words, operand in (
        ("element 0 is NaN", Operand.scaled("mxfp8", codes + 255, scales)),
        ("scale of its element 0 is nan", Operand.scaled("mxfp8", codes, scales + 128)),
        ("element 128 is -1", Operand.scaled("fp8_row", codes, [1.0, 1.0, -1.0, 1.0])),
        ("outer scale is inf", Operand.scaled("nvfp4", codes, codes[:, :8], outer=np.inf)),
    ):
        with pytest.raises(layertap.RequestError, match=f'operand "w".*{words}'):
            echo(model, operand)


def test_pytorchs_types_are_taken(model):
    torch = pytest.importorskip("torch")
    codes = torch.linspace(-448, 448, 128).reshape(2, 64).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1, 0.5], [4, 2]]).to(torch.float8_e8m0fnu)
    values = codes.float() * scales.float().repeat_interleave(32, 1)
    assert_array_equal(echo(model, Operand.scaled("mxfp8", codes, scales)), values.numpy())
    with pytest.raises(TypeError, match="are float8_e5m2"):
        Operand.scaled("mxfp8", codes.float().to(torch.float8_e5m2), scales)


def harvest(folder, dtype):
    command = ["layertap", "harvest", "-", "-m", FIXTURE, "-o", folder, "--dtype", dtype]
    command += ["-c", "logits", "-c", "top: logits -> argmax(x, dim=-1)", "--shard-size", "1"]
    subprocess.run(command, input=b"one two\nthree\n", check=True, capture_output=True)


@pytest.mark.parametrize("dtype", ["nvfp4", "bfloat16"])
def test_a_harvest_is_read_back(model, tmp_path, dtype):
    with pytest.raises(FileNotFoundError, match="finish the harvest"):
        layertap.shards(tmp_path)
    harvest(tmp_path, dtype)
    for text, shard in zip(["one two", "three"], layertap.shards(tmp_path), strict=True):
        assert_array_equal(shard["logits"], model.capture(text, "logits", dtype=dtype))
        assert_array_equal(shard["top"], model.capture(text, "logits").argmax(-1))
        assert list(shard["index.token"]) == model.tokenize(text).ids


def test_a_scaled_file_opens_anywhere_and_a_damaged_one_is_refused(tmp_path):
    harvest(tmp_path, "mxfp8")
    file = tmp_path / "shard-00000.safetensors"
    raw, whole = load_file(file)["logits"], file.read_bytes()
    assert raw.shape[1] == Layout("mxfp8", (331,)).nbytes == 331 + 11
    end = 8 + int.from_bytes(whole[:8], "little")
    assert json.loads(whole[8:end])["__metadata__"]["scaled:logits"] == "mxfp8 331"

    for damaged in (whole[:5], whole[:-1], whole.replace(b"mxfp8 331", b"mxfp4 331")):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="shard-00000"):
            layertap.load(file)
    generator, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[generator.randrange(end)] = generator.choice(b'0159-.e[]{}",: x')
        file.write_bytes(damaged)
        try:
            layertap.load(file)
        except ValueError:
            refused += 1
    assert refused > 100
