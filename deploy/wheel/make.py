"""make.py FOLDER: builds the wheel that needs no library of the host's, in FOLDER.

`./dev package wheel` runs this at the top of the project, in the environment of deploy/conda.
"""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import auditwheel.main
import auditwheel.policy
import scikit_build_core.build as backend
from auditwheel.libc import Libc
from auditwheel.wheeltools import InWheelCtx

PREFIX = Path(sys.prefix)
LARGEST_BYTES = 60_000_000
# auditwheel leaves these to the host, but gRPC needs a newer C++ library than a cluster has.
ALSO_BUNDLED = {"libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"}
# Their code is compiled into the CUDA module.
INSIDE_CUDA_MODULE = ("nvidia-cuda-runtime", "nvidia-cuda-cccl", "nvidia-cutlass")


def build(folder: Path) -> Path:
    """Without isolation, whose changing paths would have everything compiled again."""
    if requirements := backend.get_requires_for_build_wheel():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        subprocess.run([*pip, *requirements], check=True)
    return Path(folder, backend.build_wheel(str(folder), {"build-dir": "build-wheel"}))


@functools.cache
def conda_packages() -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in (PREFIX / "conda-meta").glob("*.json")]


def conda_package(name: str) -> dict[str, Any]:
    return next(package for package in conda_packages() if package["name"] == name)


def bundle_libraries(wheel: Path, folder: Path) -> Path:
    """auditwheel fails unless all that is bundled runs on the glibc of the compiler's sysroot."""
    # Its policies have no option that bundles more, so it is given a copy without those libraries.
    policy_files = auditwheel.policy._POLICY_JSON_MAP
    policies = json.loads(policy_files[Libc.GLIBC].read_text())
    for policy in policies:
        policy["lib_whitelist"] = sorted(set(policy["lib_whitelist"]) - ALSO_BUNDLED)
        for versions in policy["symbol_versions"].values():
            for family in ("GLIBCXX", "CXXABI", "GCC", "ZLIB"):
                versions.pop(family, None)
    policy_files[Libc.GLIBC] = folder / "policy.json"
    policy_files[Libc.GLIBC].write_text(json.dumps(policies))

    glibc = conda_package("sysroot_linux-64")["version"]
    tag = f"manylinux_{glibc.replace('.', '_')}_{os.uname().machine}"
    sys.argv = ["auditwheel", "repair", str(wheel), f"--plat={tag}", "--exclude=libcublas*"]
    sys.argv += [f"--wheel-dir={folder}", "--only-plat", "--zip-compression-level=0", "--strip"]
    if auditwheel.main.main():
        sys.exit("auditwheel could not repair the wheel")
    return next(folder.glob("*manylinux*.whl"))


def forget_prefix(library: Path) -> None:
    """OpenSSL and Kerberos read settings, and so load code, from the folder they were installed in.

    On a user's machine that folder could be anyone's. Nothing can be under /dev/null.
    """
    prefix = os.fsencode(PREFIX)
    library.write_bytes(library.read_bytes().replace(prefix, b"/dev/null".ljust(len(prefix), b"/")))


def owner_of(library: Path) -> dict[str, Any]:
    """auditwheel has renamed libz.so.1 to libz-HASH.so.1."""
    stem, suffix = library.name.split(".", 1)
    original = f"lib/{stem.rpartition('-')[0]}.{suffix}"
    for package in conda_packages():
        if original in package["files"]:
            return package
    sys.exit(f"{library.name} is not from {PREFIX}; unset LD_LIBRARY_PATH")


def copy_conda_licence(package: dict[str, Any], licences: Path) -> None:
    """An environment has no licences, but the cache that it was made from does."""
    folder = licences / f"{package['name']}-{package['version']}"
    texts = Path(package["extracted_package_dir"], "info/licenses")
    if package["name"] in ("libgcc", "libstdcxx"):
        # These hold only their exception to the GPL, whose text comes with the linker.
        texts = texts.parents[1] / "share/licenses"
        linker = conda_package("ld_impl_linux-64")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(linker["extracted_package_dir"], "info/licenses/COPYING3"), folder)
    if not texts.is_dir():
        sys.exit(f"the licence of {package['name']} is not in {texts}; remove {PREFIX}")
    shutil.copytree(texts, folder, dirs_exist_ok=True)


def copy_pip_licence(name: str, licences: Path) -> None:
    package = importlib.metadata.distribution(name)
    texts = [file for file in package.files or [] if file.name.upper().startswith("LICENSE")]
    if not texts:
        sys.exit(f"{name} came without its licence")
    folder = licences / f"{name}-{package.version}"
    folder.mkdir(parents=True)
    for text in texts:
        shutil.copy(text.locate(), folder)


def finish(wheel: Path, finished: Path) -> None:
    with InWheelCtx(wheel, finished) as unpacked:
        top = unpacked.path
        licences = next(top.glob("*.dist-info")) / "licenses"
        for library in top.glob("layertap.libs/*"):
            forget_prefix(library)
            copy_conda_licence(owner_of(library), licences)
        shutil.copy(PREFIX / "ssl/cacert.pem", top / "layertap_programs")
        copy_conda_licence(conda_package("ca-certificates"), licences)
        for module in top.rglob("layertap-cuda.so"):
            forget_prefix(module)  # auditwheel leaves the RPATH of a file that needs no library
            for name in INSIDE_CUDA_MODULE:
                copy_pip_licence(name, licences)


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wheel = bundle_libraries(build(Path(scratch)), Path(scratch))
        finished = folder / wheel.name
        finish(wheel, finished)
    if (size := finished.stat().st_size) >= LARGEST_BYTES:
        sys.exit(f"{finished} has {size:,} bytes, and should have under {LARGEST_BYTES:,}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
