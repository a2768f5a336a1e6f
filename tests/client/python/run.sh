#!/usr/bin/env bash
# run.sh BUILD_FOLDER [PYTEST_OPTION...]: tests the Python client against that build's programs.
# LAYERTAP_TEST_PYTHON names another Python to do it in, such as one that has PyTorch.
set -euo pipefail
build=$(realpath "$1")
shift
cd "$(dirname "$0")/../../.."

# shellcheck source=.dev/install.sh
source .dev/install.sh

python=${LAYERTAP_TEST_PYTHON:-$PWD/.tools/python/bin/python}
if [[ -z ${LAYERTAP_TEST_PYTHON:-} ]]; then
    need_venv python grpcio==1.78.0 protobuf==6.33.5 numpy==2.2.6 jinja2==3.1.6 \
        safetensors==0.8.0 pytest==9.1.1 setuptools==80.9.0
fi
need_nginx
PATH=$PATH:$PWD/.tools/nginx/usr/sbin
export PYTHONPATH=$PWD/client/python/src
cd tests/client/python
PATH=$build:$PATH exec "$python" -m pytest -q -rs -p no:cacheprovider "$@"
