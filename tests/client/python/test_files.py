"""Files of operands, as NumPy, PyTorch and safetensors write them."""

import contextlib
import os
import pickle
import random
import sys
import zipfile

import layertap
import numpy as np
import pytest
from harness import ROOT, STREAM, assert_close
from safetensors.numpy import save_file

SAMPLES = ROOT / "tests/engine/files/samples"
DAMAGED_FILES = 200
MATRIX = np.arange(12).reshape(3, 4)
ARRAYS = {name: MATRIX.astype(name) for name in ("float64", "float16", "int64", "uint8", "bool")}


def assert_same(found, wanted):
    assert set(found) == set(wanted)
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def torch_archive(file, pickled):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)


def test_numpys_and_safetensors_files(model, expected, tmp_path):
    file = tmp_path / "any.name"
    arrays = ARRAYS | {"turned": MATRIX.T, "big": MATRIX.astype(">f4"), "v": expected.v}
    for save in (np.savez, np.savez_compressed):
        with file.open("wb") as output:
            save(output, **arrays)
        assert_same(layertap.load(file), arrays)
    found = model.capture(expected.ids, STREAM, "x + v", operands=layertap.load(file))
    assert_close(found, expected[STREAM] + expected.v)
    save_file(ARRAYS, file)
    assert_same(layertap.load(file), ARRAYS)
    with file.open("wb") as output:
        np.save(output, MATRIX)
    assert_same(layertap.load(file), {"": MATRIX})


def test_each_way_that_pytorch_and_numpy_save():
    """The command reads the same samples, which generators/tensor_files.py wrote."""
    expected = layertap.load(SAMPLES / "expected.safetensors")
    files = {name.partition(":")[0] for name in expected}
    assert len(files) >= 11
    found = {
        f"{file}:{name}": array
        for file in files
        for name, array in layertap.load(SAMPLES / file).items()
        if array.dtype.kind != "U"
    }
    assert set(found) == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name].astype(array.dtype), array, name, strict=True)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("module.pt", "torch.nn.modules.linear.Linear"),
        ("namespace.pt", "argparse.Namespace"),
        ("sparse.pt", "_rebuild_sparse_tensor"),
        ("negated.pt", "negated"),
        ("twice.pt", "two tensors are named 'a.b'"),
    ],
)
def test_what_is_more_than_plain_tensors_is_refused(file, cause):
    with pytest.raises(ValueError, match=f"{file}: .*{cause}"):
        layertap.load(SAMPLES / file)


def test_a_safetensors_file_may_begin_as_a_pickle_does(tmp_path):
    for padding in range(0, 256, 8):
        save_file(ARRAYS, tmp_path / "file", {"note": " " * padding})
        assert_same(layertap.load(tmp_path / "file"), ARRAYS)


def test_nothing_in_a_file_is_imported_or_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file = tmp_path / "saved.npz"
    np.savez(file, v=np.array([MakesAFolder()]))
    with pytest.raises(ValueError, match="Object arrays"):
        layertap.load(file)
    for pickled, name in [(pickle.dumps(MakesAFolder()), "mkdir"), (b"cthis\ns\n.", "this.s")]:
        torch_archive(file, pickled)
        with pytest.raises(ValueError, match=name):
            layertap.load(file)
    assert "this" not in sys.modules and not (tmp_path / "made").exists()


def test_a_small_pickle_cannot_ask_for_much(tmp_path):
    endless, doubled = [], []
    endless.append(endless)
    for _ in range(60):
        doubled = [doubled, doubled]
    far_memo = b"\x80\x02]r\xff\xff\xff\x7f."
    for pickled in (pickle.dumps(endless), pickle.dumps(doubled), far_memo):
        torch_archive(tmp_path / "saved.pt", pickled)
        with pytest.raises(ValueError, match=r"hold each other|damaged"):
            layertap.load(tmp_path / "saved.pt")


def damaged(data, dice):
    changed = bytearray(data)
    for _ in range(dice.randint(1, 3)):
        changed[dice.randrange(len(data))] = dice.choice([dice.randrange(256), dice.choice(data)])
    return bytes(changed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sample", ["state.pt", "protocol5.pth", "older.pt", "deflated.npz"])
def test_a_damaged_file_is_read_or_refused(sample, tmp_path):
    whole, file, members = (SAMPLES / sample).read_bytes(), tmp_path / "damaged", {}
    if sample != "older.pt":
        with zipfile.ZipFile(SAMPLES / sample) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    dice, read = random.Random(0), 0
    for turn in range(DAMAGED_FILES):
        if turn % 3 == 0 or not members:
            file.write_bytes(damaged(whole, dice))
        else:  # within the archive, where its checksums do not show it
            with zipfile.ZipFile(file, "w") as archive:
                for number, (name, data) in enumerate(members.items()):
                    archive.writestr(name, data if number else damaged(data, dice))
        with contextlib.suppress(ValueError):
            for array in layertap.load(file).values():
                array.tobytes()
            read += 1
    assert 0 < read < DAMAGED_FILES
