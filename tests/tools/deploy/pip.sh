# The ways in which pip installs layertap. Each must trace GPT-2, from a folder outside the checkout.
# shellcheck disable=SC2016,SC2154

GPT2=openai-community/gpt2 EIFFEL='The Eiffel Tower is located in the city of'
MODELS=${HF_HOME:-$HOME/.cache/huggingface}
REPOSITORY=git+file://$PWD # which has what is committed

# Sets `wheel` to WHEEL, or to a new one.
need_wheel() {
    wheel=${WHEEL:-$(./dev package wheel)}
    wheel=$(realpath -e "$wheel")
}

# new_venv NAME: sets `prefix` to an empty environment.
new_venv() {
    prefix=$scratch/$1
    python3 -m venv "$prefix"
}

pip_install() { "$prefix/bin/python" -m pip install --disable-pip-version-check "$@"; }

# Runs a command with only the programs of `prefix`, and a home that has only the cache of models.
installed() {
    mkdir -p "$MODELS" "$scratch/home/.cache"
    ln -sfn "$MODELS" "$scratch/home/.cache/huggingface"
    /usr/bin/env -i -C "$scratch/home" HOME="$scratch/home" PATH="$prefix/bin" "$@"
}

# expect_traces RUNNER SCRIPT: RUNNER runs a command, and finds trace_gpt2.py as SCRIPT.
expect_traces() {
    expect "the command traces GPT-2" Paris "$1" layertap trace -m $GPT2 "$EIFFEL" --decode \
        --capture 'layers.11.layer_output[-1] -> argmax(unembed(x), dim=-1)'
    expect "Python traces GPT-2" site-packages/layertap "$1" python "$2"
}

expect_installed_traces() {
    # This one keeps the variables that may be needed to reach the hub.
    quietly "$prefix/bin/layertap" describe -m $GPT2
    cp tests/tools/deploy/trace_gpt2.py "$scratch"
    expect_traces installed "$scratch/trace_gpt2.py"
}

expect_hardened() {
    local sign
    for sign in GNU_RELRO BIND_NOW 'NOW PIE' __stack_chk_fail printf_chk; do
        expect "the server has $sign" "$sign" readelf -W --segments --dynamic --dyn-syms \
            "$prefix"/lib/python*/site-packages/layertap_programs/bin/layertap-server
    done
}

expect_cuda_extra() {
    local stub
    if ! grep -q layertap-cuda.so "$prefix"/lib/python*/site-packages/layertap-*.dist-info/RECORD; then
        say "  skipped loading the CUDA module: this wheel was made without it"
        return
    fi
    stub=$(stub_driver) || return 0
    mkdir "$scratch/driver"
    cp "$stub" "$scratch/driver/libcuda.so.1"
    local try=(fails installed LD_LIBRARY_PATH="$scratch/driver" LD_DEBUG=libs layertap-server
        --self-test --device cuda)
    quietly pip_install "${wheel}[cuda]"
    expect "the module loads" "stub library" "${try[@]}"
    expect "with the cuBLAS of the extra" "calling init: $prefix/lib/$(cd "$prefix/lib" &&
        echo python*/site-packages/nvidia/cu13/lib/libcublas.so.13)" "${try[@]}"
}

expect_first_picture() {
    local start=$SECONDS
    new_venv timed
    quietly pip_install --no-cache-dir "$wheel"
    quietly installed layertap lens -m $GPT2 "$EIFFEL" --out first.svg
    expect "from no environment to the first picture in $((SECONDS - start)) s" Paris \
        cat "$scratch/home/first.svg"
}

check_wheel() {
    local wheel prefix
    need python
    need_wheel
    new_venv wheel
    quietly pip_install "$wheel"
    expect_installed_traces
    expect_first_picture
    expect_hardened
    expect "it has gRPC's licence" "Apache License" \
        sh -c 'cat "$0"/lib/python*/site-packages/layertap-*.dist-info/licenses/libgrpc-*/*' "$prefix"

    background server "$prefix/bin/layertap-server" --model $GPT2 --listen "unix:$scratch/socket"
    await installed layertap-server --health-check --listen "unix:$scratch/socket"
    expect_cuda_extra
    new_venv client
    quietly pip_install "$REPOSITORY#subdirectory=client/python"
    expect "the client alone has no server" "" test ! -e "$prefix/bin/layertap-server"
    expect "and traces on another's" traced \
        installed python "$scratch/trace_gpt2.py" "unix:$scratch/socket"
}

# With no network, as on a cluster's compute node.
as_offline_nobody() {
    unshare --net "${ENTER[@]}" "$root" setpriv --reuid=65534 --regid=65534 --clear-groups \
        env HOME=/home/nobody PATH=/tmp/venv/bin "$@"
}

# The oldest Python, in a root that has no library of the wheel's build.
check_bare() {
    ((EUID == 0)) || die "making a root to install in needs root"
    local wheel prefix root=$scratch/root model=hub/models--${GPT2/\//--}
    need python
    need_wheel
    new_root "$root" "${BARE_ROOT:-}"
    quietly micromamba create -y -p "$root/opt/python" --relocate-prefix /opt/python --always-copy \
        -c conda-forge python=3.10
    new_venv outside
    quietly "$prefix/bin/python" -m pip download --dest "$root/opt/wheels" --python-version 3.10 \
        --only-binary :all: --platform=manylinux{2014,_2_28}_"$(uname -m)" "$wheel"
    if [[ ! -d $MODELS/$model ]]; then
        quietly pip_install "$wheel"
        quietly "$prefix/bin/layertap" describe -m $GPT2
    fi
    mkdir -p "$root/home/nobody/.cache/huggingface/$model"
    cp -rL "$MODELS/$model"/{refs,snapshots} "$root/home/nobody/.cache/huggingface/$model"
    chown -R 65534:65534 "$root/home/nobody"
    cp tests/tools/deploy/trace_gpt2.py "$root/tmp"

    quietly as_offline_nobody /opt/python/bin/python -m venv /tmp/venv
    expect "nobody installs it, where the host has $(inside getconf GNU_LIBC_VERSION)" \
        "Successfully installed" as_offline_nobody pip install --no-index -f /opt/wheels layertap
    expect "it takes only glibc from the host" "" fails inside sh -c \
        'ldd /tmp/venv/lib/python3.10/site-packages/layertap_programs/bin/* | grep "=>" |
            grep -vE "/layertap.libs/|/lib(c|m|dl|rt|pthread|resolv)\.so"'
    expect_traces as_offline_nobody /tmp/trace_gpt2.py
}

check_git() {
    local prefix
    need build cuda python
    new_venv git
    # Hiding the system's headers makes every library missing.
    LAYERTAP_CUDA=OFF CMAKE_ARGS=-DCMAKE_IGNORE_PATH=/usr/include \
        expect "a build without libraries says what installs them" \
        "Run: sudo apt install libgrpc-dev" fails pip_install "$REPOSITORY"
    quietly pip_install "$REPOSITORY"
    expect_installed_traces
}

check_conda() {
    local prefix=$scratch/conda
    quietly micromamba create -y -p "$prefix" -f deploy/conda/environment.yml
    quietly micromamba run -p "$prefix" python -m pip install "$REPOSITORY"
    expect "its gRPC is conda's" "$prefix/lib/libgrpc.so" \
        ldd "$prefix"/lib/python3.??/site-packages/layertap_programs/bin/layertap-server
    expect_installed_traces
}
