"""Files of operands, as NumPy, PyTorch and safetensors write them."""

import contextlib
import io
import os
import pickle
import random
import sys
import zipfile

import layertap
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import STREAM, assert_close

DAMAGED_FILES = 300
MATRIX = np.arange(12).reshape(3, 4)
ARRAYS = {name: MATRIX.astype(name) for name in ("float64", "float16", "int64", "uint8", "bool")}


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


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


def test_what_torch_saves(torch, tmp_path):
    file, whole = tmp_path / "saved.pt", torch.arange(24.0).reshape(2, 3, 4)
    layer = torch.nn.Linear(2, 3)
    tensors = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
    tensors |= {"view": whole[1, :, ::2].T, "one": whole[1, 1, 1], "none": whole[:0]}
    tensors |= {"wide": whole[0, 0].expand(5, 4)}
    others = {"half": whole.bfloat16(), "state": layer.state_dict(), "list": [3, layer.bias]}
    notes = {"step": 7, "shape": whole.shape, "device": whole.device}
    wanted = {name: tensor.numpy() for name, tensor in tensors.items()}
    wanted |= {f"state.{name}": tensor.numpy() for name, tensor in layer.state_dict().items()}
    wanted |= {"half": whole.numpy(), "list.1": wanted["state.bias"]}
    for protocol in (2, 5):
        torch.save(tensors | others | notes, file, pickle_protocol=protocol)
        assert_same(layertap.load(file), wanted)
    torch.save(whole[1], file)
    assert_same(layertap.load(file), {"": whole[1].numpy()})

    torch.save(layer, file)
    with pytest.raises(ValueError, match=r"torch\.nn\.modules\.linear\.Linear"):
        layertap.load(file)
    torch.save(whole, file, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="save it again"):
        layertap.load(file)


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
@pytest.mark.parametrize("kind", ["pt", "npz"])
def test_a_damaged_file_is_read_or_refused(kind, tmp_path, request):
    whole, file = io.BytesIO(), tmp_path / "damaged"
    if kind == "pt":
        torch = request.getfixturevalue("torch")
        torch.save({"v": [torch.ones(2, 3).T], "state": torch.nn.Linear(2, 2).state_dict()}, whole)
    else:
        np.savez_compressed(whole, **ARRAYS)
    with zipfile.ZipFile(whole) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    dice, read = random.Random(0), 0
    for turn in range(DAMAGED_FILES):
        if turn % 3 == 0:
            file.write_bytes(damaged(whole.getvalue(), dice))
        else:  # within the archive, where its checksums do not show it
            with zipfile.ZipFile(file, "w") as archive:
                for number, (name, data) in enumerate(members.items()):
                    archive.writestr(name, data if number else damaged(data, dice))
        with contextlib.suppress(ValueError):
            for array in layertap.load(file).values():
                array.tobytes()
            read += 1
    assert 0 < read < DAMAGED_FILES
