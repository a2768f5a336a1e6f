import shutil
from pathlib import Path

from harness import ROOT
from public_api import public_api


def test_the_clients_and_flags_keep_all_that_was_released():
    released = (ROOT / "tests/client/released/api.txt").read_text().splitlines()
    today = set(public_api(ROOT, Path(shutil.which("layertap")).parent))
    assert {line.split()[0] for line in released} == {"c", "python", "layertap", "layertap-server"}
    assert [line for line in released if line not in today] == []
