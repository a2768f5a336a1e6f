#!/usr/bin/env bash
# run.sh BUILD_FOLDER [OPTION...]: sends random requests to that build's server, or to
# LAYERTAP_SERVER. LAYERTAP_TEST_PYTHON names a Python that has PyTorch and transformers already.
set -euo pipefail
build=$(realpath "$1")
shift
cd "$(dirname "$0")/../../.."

# shellcheck source=.dev/install.sh
source .dev/install.sh

# shellcheck disable=SC2119
[[ -n ${LAYERTAP_TEST_PYTHON:-} ]] || need_torch
export LAYERTAP_SERVER=${LAYERTAP_SERVER:-${build@Q}/layertap-server}
export GRPC_ENABLE_FORK_SUPPORT=0
exec "${LAYERTAP_TEST_PYTHON:-$TORCH_PYTHON}" tests/tools/differential/main.py "$@"
