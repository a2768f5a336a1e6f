#!/usr/bin/env bash
# run.sh BUILD_FOLDER [PYTEST_OPTION...]: tests the Python client against that build's programs.
# LAYERTAP_TEST_PYTHON names another Python to do it in.
set -euo pipefail
build=$(realpath "$1")
shift
cd "$(dirname "$0")/../../.."

# shellcheck source=.dev/install.sh
source .dev/install.sh

# shellcheck disable=SC2119
[[ -n ${LAYERTAP_TEST_PYTHON:-} ]] || need_torch
need_nginx
PATH=$PATH:$PWD/.tools/nginx/usr/sbin
export PYTHONPATH=$PWD/client/python/src
cd tests/client/python
PATH=$build:$PATH exec "${LAYERTAP_TEST_PYTHON:-$TORCH_PYTHON}" -m pytest -q -rs -p no:cacheprovider "$@"
