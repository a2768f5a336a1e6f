#!/usr/bin/env bash
# ./dev deploy-check [NAME...]: runs check_NAME from a file here. Each tries a part of deploy/ with
# the real tools, on loopback, in a scratch folder outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/../../.."


# shellcheck source=.dev/install.sh
source .dev/install.sh
# shellcheck source=tests/tools/deploy/packages.sh
source tests/tools/deploy/packages.sh
# shellcheck source=tests/tools/deploy/pip.sh
source tests/tools/deploy/pip.sh
# shellcheck source=tests/tools/deploy/compilers.sh
source tests/tools/deploy/compilers.sh
# shellcheck source=tests/tools/deploy/image.sh
source tests/tools/deploy/image.sh
# shellcheck source=tests/tools/deploy/kubernetes.sh
source tests/tools/deploy/kubernetes.sh
# shellcheck source=tests/tools/deploy/job.sh
source tests/tools/deploy/job.sh
# shellcheck source=tests/tools/deploy/slurm.sh
source tests/tools/deploy/slurm.sh

unset LAYERTAP_ADDRESS LAYERTAP_MODEL
TOKEN=0123456789abcdef0123456789abcdef
PROMPT='A fox jumps over the dog. A fox' ANSWER='jumps over the dog.' # as in transformers

# expect WHAT TEXT COMMAND...: the command succeeds, and its output has the text.
expect() {
    local output
    output=$("${@:3}" 2>&1) || die "$1: failed: $output"
    [[ $output == *"$2"* ]] || die "$1: no '$2' in: $output"
    echo "  ok  $1"
}

fails() { ! "$@"; }

# await COMMAND...: repeats it until it succeeds.
await() {
    local end=$((SECONDS + 60))
    until "$@" &>/dev/null; do
        ((SECONDS < end)) || "$@" || die "gave up waiting for: $*"
        sleep 0.3
    done
}

free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }

# background NAME COMMAND...: logs to NAME.log, and ends with the check at the latest.
background() { "${@:2}" &>"$scratch/$1.log" & }

# The toolkit's stand-in for NVIDIA's driver, which gets a server as far as calling its CUDA module.
stub_driver() {
    realpath -eq "$(dirname "$(realpath "$(command -v nvcc || echo /)")")/../lib64/stubs/libcuda.so" ||
        ! say "  skipped loading the CUDA module: there is no toolkit to take a stand-in driver from"
}

# need_conda PROGRAM PACKAGE...: unless the program is on the PATH, installs the packages.
need_conda() {
    PATH=$PATH:$PWD/.tools/$1/bin
    has "$1" && return
    has micromamba || die "put the programs of ${*:2} on the PATH, or micromamba to install them"
    quietly micromamba create -y -p "$PWD/.tools/$1" -c conda-forge "${@:2}"
}

# What has no use left gets no time to shut down.
clean_up() {
    local job
    for job in $(jobs -p); do kill -KILL "$job" || true; done
    wait
    rm -rf --one-file-system "$scratch"
} 2>/dev/null

CHECKS=(wheel bare git conda compilers packages compose kubernetes job slurm image cuda-image)
(($#)) || set -- "${CHECKS[@]}"
for name; do
    [[ " ${CHECKS[*]} " == *" $name "* ]] || die "there is no check '$name'; choose from ${CHECKS[*]}"
done
for name; do
    echo "== $name"
    (
        scratch=$(mktemp -d)
        trap clean_up EXIT
        "check_$name"
    )
done
