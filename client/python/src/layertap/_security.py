"""Addresses, certificates and tokens, checked before gRPC can fail on them without a word."""

from __future__ import annotations

import codecs
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Security:
    """Those options of `connect`. Each process reads the files and LAYERTAP_TOKEN for itself."""

    token: str | None = field(repr=False)
    token_file: Path | None
    tls: bool
    tls_ca: Path | None
    tls_name: str | None
    tls_cert: Path | None
    tls_key: Path | None
    allow_plaintext: bool

    def credentials(self) -> Any:
        return _tls_credentials(self.tls_ca, self.tls_cert, self.tls_key) if self.tls else None

    def token_for(self, addresses: Iterable[str]) -> str | None:
        token = _read_token(self.token, self.token_file)
        for address in addresses:
            if token and not (self.tls or self.allow_plaintext or is_this_machine(address)):
                raise ValueError(
                    f"the token would travel to {address} unencrypted; "
                    "pass tls=True or allow_plaintext=True"
                )
        return token

    def __getstate__(self) -> dict[str, Any]:
        if self.token is not None:
            raise TypeError(
                "a pickle of this model would hold its token; connect with token_file= or "
                "LAYERTAP_TOKEN in place of token="
            )
        return vars(self)


def split_addresses(given: str | Iterable[str]) -> list[str]:
    joined = given if isinstance(given, str) else ",".join(given)
    addresses = [address.strip() for address in joined.split(",")]
    for address in addresses:
        port = re.fullmatch(r"(?!https?://).+:(\d{1,5})", address)
        if not re.match("unix:.", address) and not (port and 0 < int(port[1]) < 65536):
            raise ValueError(f"{address!r} is not an address; write HOST:PORT or unix:PATH")
    return addresses


def is_this_machine(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return address.startswith("unix:") or host == "localhost"


def _read_token(token: str | None, file: Path | None) -> str | None:
    if token is not None and file is not None:
        raise ValueError("give token or token_file, and not both")
    if file is not None:
        data = file.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        token = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
        if not token.strip():
            raise ValueError(f"token_file: {file} has no token in it")
    elif token is None:
        token = os.environ.get("LAYERTAP_TOKEN") or None
    if token is not None and not re.fullmatch("[!-~]+", token.strip()):
        raise ValueError("a token is one word of printable ASCII, and this one is not")
    return token and token.strip()


def _tls_credentials(ca: Path | None, cert: Path | None, key: Path | None) -> Any:
    """Without `ca`, the system's authorities are trusted."""
    if (cert is None) != (key is None):
        raise ValueError("mutual TLS needs both tls_cert and tls_key")
    roots, chain, secret = (None if file is None else _read_pem(file) for file in (ca, cert, key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if roots:
            context.load_verify_locations(cadata=roots.decode("ascii", errors="ignore"))
    except ssl.SSLError:
        raise ValueError(f"{ca} holds no certificate") from None
    try:
        if cert is not None and key is not None:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(f"{key} is not the key of {cert}, or has a passphrase") from None
    system = ssl.get_default_verify_paths().cafile
    if roots is None and system:  # grpcio would use a list of its own
        roots = Path(system).read_bytes()
    return grpc.ssl_channel_credentials(roots, secret, chain)


def _read_pem(file: Path) -> bytes:
    data = file.read_bytes()
    start = data.find(b"-----BEGIN ")
    if start < 0:
        raise ValueError(f"{file} is not a PEM file; give one with a -----BEGIN line")
    return data[start:]
