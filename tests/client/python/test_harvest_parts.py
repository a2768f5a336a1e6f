"""A harvest in parts reads back as one, or says which part is at fault."""

import json
import shutil
import subprocess

import layertap
import numpy as np
import pytest
from harness import STREAM, assert_close


def harvest(model, prompts, folder, parts, *flags):
    """Starts all the parts at once, as a scheduler may. With no parts, harvests the whole."""
    file = folder.with_suffix(".jsonl")
    file.write_text("".join(f"{prompt}\n" for prompt in prompts))
    command = ["layertap", "harvest", file, "-s", model.address, "-c", STREAM, "-o", folder, *flags]
    shares = [[f"--part={index}/{parts}"] for index in range(parts)] or [[]]
    processes = [subprocess.Popen([*command, "--shard-size=1K", *share]) for share in shares]
    assert [process.wait(60) for process in processes] == [0] * len(shares)
    return folder


def joined(folder):
    shards = list(layertap.shards(folder))
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}


def part(folder, index):
    return folder / f"part-{index:05}-of-00005"


@pytest.fixture(scope="module")
def finished(model, expected, tmp_path_factory):
    return harvest(model, expected.prefixes * 2, tmp_path_factory.mktemp("parts") / "acts", 5)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "acts")


def test_the_rows_are_those_of_one_harvest(model, expected, finished, tmp_path):
    prompts = expected.prefixes * 2
    parts, whole = joined(finished), joined(harvest(model, prompts, tmp_path / "whole", 0))
    assert_close(parts[STREAM], np.concatenate([expected[STREAM][: len(ids)] for ids in prompts]))
    assert {name: rows.tobytes() for name, rows in parts.items()} == {
        name: rows.tobytes() for name, rows in whole.items()
    }
    assert {shard.fingerprint for shard in layertap.shards(finished)} == {
        model.description.fingerprint
    }


def test_a_part_reads_alone(finished):
    numbers = [joined(part(finished, index))["index.prompt"] for index in range(5)]
    assert np.array_equal(np.concatenate(numbers), joined(finished)["index.prompt"])


def test_there_may_be_more_parts_than_prompts(model, expected, tmp_path):
    rows = joined(harvest(model, [expected.ids] * 2, tmp_path / "acts", 5))
    assert_close(rows[STREAM], np.concatenate([expected[STREAM]] * 2))


def test_missing_and_unfinished_parts_are_named(folder):
    (part(folder, 4) / "harvest.json").unlink()
    with pytest.raises(FileNotFoundError, match="part 4 is unfinished"):
        layertap.shards(folder)
    for index in (1, 2):
        shutil.rmtree(part(folder, index))
    said = "parts 1-2 are missing and part 4 is unfinished; .* --part I/5 for I in 1-2,4$"
    with pytest.raises(FileNotFoundError, match=said):
        layertap.shards(folder)


@pytest.mark.parametrize("lost", ["parts.json", "part-00003-of-00005/shard-00001.safetensors"])
def test_a_lost_file_is_named_before_any_row_is_read(folder, lost):
    (folder / lost).unlink()
    with pytest.raises(FileNotFoundError, match=lost):
        layertap.shards(folder)


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("part-00002-of-00005/harvest.json", {"fingerprint": "0"}, "00005 is of another model"),
        ("part-00002-of-00005/harvest.json", {"dataset_sha256": "0"}, "another dataset"),
        ("part-00002-of-00005/harvest.json", {"request": {}}, "another request"),
        ("part-00002-of-00005/harvest.json", {"part": "3/5"}, "holds part 3/5, not 2/5"),
        ("part-00002-of-00005/harvest.json", {"first_prompt": 0}, "starts at prompt 0"),
        ("part-00002-of-00005/harvest.json", {"shards": []}, "the shards of .* end at prompt"),
        ("parts.json", {"layertap_format": "harvest-parts/2"}, "reads harvest-parts/1"),
        ("parts.json", {"parts": 4}, "does not belong to this harvest in 4 parts"),
        ("parts.json", {"parts": 10**12}, "is damaged"),
        ("parts.json", {"prompts": None}, "is damaged"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(folder, file, change, said):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(ValueError, match=said):
        joined(folder)


def test_a_shard_of_another_part_is_refused(folder):
    shutil.copy(part(folder, 1) / "shard-00000.safetensors", part(folder, 2))
    with pytest.raises(ValueError, match="of another harvest or part"):
        joined(folder)
