"""What of deploy/ can be checked at once. ./dev deploy-check tries it for real."""

import re
import subprocess

from harness import ROOT

CMAKE_OPTIONS = {"CUDA", "CUDA_ARCHITECTURES", "CUTLASS"}


def server_help():
    return subprocess.check_output(["layertap-server", "--help"], text=True)


def test_every_variable_is_a_flag():
    """The server passes over a variable that it does not know."""
    files = [ROOT / "Dockerfile", *(file for file in ROOT.glob("deploy/**/*") if file.is_file())]
    names = {name for file in files for name in re.findall(r"LAYERTAP_(\w+)", file.read_text())}
    flags = {f"--{name.lower().replace('_', '-')}" for name in names - CMAKE_OPTIONS}
    assert "--token-file" in flags
    assert flags <= set(re.findall(r"^  (--\S+)", server_help(), re.MULTILINE))


def test_nothing_kills_a_server_that_is_draining():
    drain = int(re.search(r"--drain-seconds .*\((\d+)\)", server_help())[1])
    settings = (ROOT / "deploy/kubernetes/base/server.env").read_text()
    drain_in_pods = int(re.search(r"DRAIN_SECONDS=(\d+)", settings)[1])
    for file, key, least in [
        ("systemd/layertap.service", "TimeoutStopSec=", drain),
        ("compose/compose.yaml", "stop_grace_period: ", drain),
        ("kubernetes/base/servers.yaml", "terminationGracePeriodSeconds: ", drain_in_pods),
    ]:
        assert int(re.search(rf"{key}(\d+)", (ROOT / "deploy" / file).read_text())[1]) > least
