#!/usr/bin/env bash
# with_torch.sh BUILD_FOLDER [PYTEST_OPTION...]: those of the Python client's tests that its own
# suite skips for want of PyTorch or transformers.
set -euo pipefail
build=$(realpath "$1")
shift
cd "$(dirname "$0")/../../.."

# shellcheck source=.dev/install.sh
source .dev/install.sh

# shellcheck disable=SC2119
[[ -n ${LAYERTAP_TEST_PYTHON:-} ]] || need_torch
export LAYERTAP_TEST_PYTHON=${LAYERTAP_TEST_PYTHON:-$TORCH_PYTHON}
exec tests/client/python/run.sh "$build" -m "not gpt2" -k "loss or torch or transformers" "$@"
