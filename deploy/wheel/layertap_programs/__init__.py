"""Starts the programs that were installed with the Python client.

This is apart from `layertap` so that a command does not wait for NumPy and gRPC to be imported.
The programs run as processes of their own, so their gRPC never meets grpcio's.
"""

import os
import signal
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

# In the order in which the server reads them.
_AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# Where Debian, Red Hat and SUSE keep the authorities' certificates.
_SYSTEM_AUTHORITIES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
# Only a wheel that brings its own libcurl has these.
_OWN_AUTHORITIES = os.path.join(_HERE, "cacert.pem")


def path(program: str) -> str:
    return os.path.join(_HERE, "bin", program)


def environment() -> dict[str, str]:
    """This process's variables, and those that lead a program to cuBLAS and to certificates."""
    variables = dict(os.environ)
    if folders := _cublas_folders():
        given = variables.get("LD_LIBRARY_PATH")
        variables["LD_LIBRARY_PATH"] = ":".join([given, *folders] if given else folders)
    if os.path.exists(_OWN_AUTHORITIES):
        _name_authorities(variables)
    return variables


def run_command() -> None:
    _become("layertap")


def run_server() -> None:
    _become("layertap-server")


def _name_authorities(variables: dict[str, str]) -> None:
    """The wheel's libcurl has no file of certificates, and wants one even beside a folder."""
    given = next(filter(None, map(variables.get, _AUTHORITY_VARIABLES)), "")
    if os.path.isdir(given):
        variables["SSL_CERT_DIR"] = given
    elif given:
        return
    variables["SSL_CERT_FILE"] = next(filter(os.path.exists, _SYSTEM_AUTHORITIES), _OWN_AUTHORITIES)


def _cublas_folders() -> list[str]:
    """Those of NVIDIA's wheels for CUDA 13 and 12, which PyTorch installs too, and conda's.

    All of sys.path counts, since a cluster's PyTorch is often outside the user's environment.
    """
    folders = [
        os.path.join(packages, "nvidia", name, "lib")
        for packages in sys.path
        for name in ("cu13", "cublas")
        if os.path.isabs(packages)
    ]
    folders.append(os.path.join(sys.base_prefix, "targets", f"{os.uname().machine}-linux", "lib"))
    return [folder for folder in folders if os.path.isdir(folder)]


def _become(program: str) -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(path(program), [program, *sys.argv[1:]], environment())
