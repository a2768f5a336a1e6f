# ./dev bench: finds or makes a Python with the peers, and runs tests/tools/bench/main.py in it.

# The benchmark goes on without a peer that will not install.
try_peer() { (need_torch "$@") || say "Going on without $1."; }

# The peers of the workloads that only run the model, which are also the default ones.
need_engines() {
    local names=" " argument previous=
    for argument; do
        [[ $argument == -* || ($previous == --* && $previous != --scaling && $previous != *=*) ]] ||
            names+="$argument "
        previous=$argument
    done
    [[ $names != " " && $names != " all " ]] || names=" prefill "
    [[ $names != *" prefill"* ]] || try_peer openvino==2026.5.1
    # pip compiles llama.cpp for this processor, which takes some minutes.
    [[ ! $names =~ \ (prefill|decode-(1|mxfp)) ]] || try_peer llama-cpp-python==0.3.38 gguf
}

dev_bench() {
    local python=${LAYERTAP_BENCH_PYTHON:-}
    if [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then
        if [[ -z $python && ! -s .tools/torch/installed ]]; then
            has python3 || need python
            exec python3 tests/tools/bench/options.py
        fi
        [[ $1 == formats ]] || exec "${python:-$TORCH_PYTHON}" tests/tools/bench/main.py --help
        PYTHONPATH=client/python/src exec "${python:-$TORCH_PYTHON}" tests/tools/bench/formats.py --help
    fi
    if [[ -z $python ]]; then
        need_torch
        need_engines "$@"
        python=$TORCH_PYTHON
    fi
    if [[ ${1:-} == formats ]]; then
        build_briefly layertap-server
        PYTHONPATH=client/python/src exec "$python" tests/tools/bench/formats.py "${@:2}"
    fi
    need test
    build_briefly layertap-server bench_kernels
    exec "$python" tests/tools/bench/main.py "$@"
}
