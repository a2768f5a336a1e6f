# ./dev test, ./dev differential and ./dev fuzz.

passed=0 failed=0 skipped=0

# Without abort_on_error, a leak does not fail a Criterion test.
export ASAN_OPTIONS=abort_on_error=1${ASAN_OPTIONS:+:$ASAN_OPTIONS}
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1${UBSAN_OPTIONS:+:$UBSAN_OPTIONS}
export TSAN_OPTIONS=ignore_noninstrumented_modules=1:halt_on_error=1${TSAN_OPTIONS:+:$TSAN_OPTIONS}

# One line for each reason, with the test's name if it is the only one.
list_skips() {
    awk -F ' *# SKIP *' '/^ok.*# SKIP/ { count[$2]++; name[$2] = substr($1, 6) }
        END { for (why in count)
                  print "      skipped", (count[why] > 1 ? count[why] " tests" : name[why]) ":", why }' "$1"
}

# run_suite FOLDER NAME: runs one CTest entry and adds to the totals. A Criterion suite reports each
# of its tests in a TAP file; any other entry counts as one test.
run_suite() {
    local tap=$1/results/$2.tap log=$1/results/$2.log start=$SECONDS status=0 ok=0 bad=0 skip=0
    rm -f "$tap"
    ctest --test-dir "$1" -R "^$2\$" --timeout 600 --output-on-failure &>"$log" || status=$?
    if [[ -f $tap ]]; then
        sed -i '/# SKIP test was skipped$/d' "$tap" # which is how Criterion lists those that a filter leaves out
        read -r ok bad skip < <(awk '/^ok.*# SKIP/ { skip++; next } /^ok/ { ok++ } /^not ok/ { bad++ }
                                     END { print ok + 0, bad + 0, skip + 0 }' "$tap")
    elif grep -q '(Skipped)$' "$log"; then
        skip=1
    elif ((status == 0)); then
        ok=1
    fi
    if ((status != 0 && bad == 0)); then bad=1; fi
    if ((bad)); then cat "$log"; fi
    printf '  %-22s %4d ok %3d failing %3d skipped %4d s\n' "$2" "$ok" "$bad" "$skip" \
        $((SECONDS - start))
    if [[ -f $tap ]]; then list_skips "$tap"; fi
    passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skip))
}

# Kinds that build and run only some suites, unless others are named.
declare -A KIND_SUITES=(["emulated-sanitized"]="emulator cuda")

# For the machine_code suite, where the toolkit lacks them. tests/engine/cuda/CMakeLists.txt looks there.
need_disassembler() {
    has cuobjdump || [[ -x /usr/local/cuda/bin/cuobjdump || -n ${LAYERTAP_NO_INSTALL:-} ]] ||
        need_wheels disassembler nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
}

# test_kind KIND [SUITE...]
test_kind() {
    local kind=$1 folder suite known targets=(all)
    shift
    folder=$(folder_of "$kind")
    echo "== $kind"
    configure "$kind"
    mapfile -t known < <(ctest --test-dir "$folder" -N | sed -n 's/^ *Test *#[0-9]*: //p')
    for suite; do
        [[ " ${known[*]} " == *" $suite "* ]] ||
            die "the $kind build has no suite '$suite'; choose from ${known[*]}"
    done
    if (($# == 0)) && [[ -v KIND_SUITES[$kind] ]]; then
        read -ra known <<<"${KIND_SUITES[$kind]}"
        targets=("${known[@]/#/test_}")
    fi
    if [[ " ${*:-${known[*]}} " == *" machine_code "* ]]; then need_disassembler; fi
    if ! quietly cmake --build "$folder" --parallel "$JOBS" --target "${targets[@]}"; then
        echo "  the $kind build failed"
        failed=$((failed + 1))
        return
    fi
    for suite in "${@:-${known[@]}}"; do
        if [[ -n $suite ]]; then run_suite "$folder" "$suite"; fi
    done
}

# Criterion cannot start under ThreadSanitizer, so plain suites drive servers that are built with it.
test_threads() {
    configure threads
    quietly cmake --build build-threads --parallel "$JOBS" --target layertap-server rigged-server
    (($#)) || set -- server client
    LAYERTAP_SERVER=$PWD/build-threads/layertap-server \
        LAYERTAP_TEST_RIGGED_SERVER=$PWD/build-threads/tests/server/rigged-server test_kind plain "$@"
}

dev_test() {
    need build test
    # Now, where sudo can be seen to ask, and not from inside the Python client's suite.
    (($#)) || need_python
    # Likewise, since the download may take longer than a suite is given.
    if [[ -z ${LAYERTAP_TEST_PYTHON:-} && ($# == 0 || $* =~ ^plain$|differential|python_torch) ]]; then
        need_torch
    fi
    if [[ ${1:-} == threads ]]; then
        test_threads "${@:2}"
    elif is_kind "${1:-}"; then
        test_kind "$@"
    elif (($#)); then
        test_kind plain "$@"
    else
        test_kind plain
        test_kind sanitized
        test_kind emulated
        test_kind emulated-sanitized
    fi
    echo "$passed passed, $failed failed, $skipped skipped"
    ((failed == 0))
}

dev_differential() {
    [[ -n ${LAYERTAP_SERVER:-} ]] || build_briefly layertap-server
    exec tests/tools/differential/run.sh build "$@"
}

# run_fuzzer NAME SECONDS: what it finds is kept in build-fuzz/corpus for the next run.
run_fuzzer() {
    local corpus=build-fuzz/corpus/$1 log=build-fuzz/corpus/$1.log
    local arguments=("$corpus" -max_total_time="$2" -timeout=20 -artifact_prefix="$corpus-")
    mkdir -p "$corpus"
    if [[ -d tests/tools/fuzz/$1.seeds ]]; then arguments+=("tests/tools/fuzz/$1.seeds"); fi
    if [[ -f tests/tools/fuzz/$1.dict ]]; then arguments+=(-dict="tests/tools/fuzz/$1.dict"); fi
    if "build-fuzz/fuzzers/$1" "${arguments[@]}" &>"$log"; then
        printf '  %-22s %s\n' "$1" "$(grep '^Done' "$log")"
    else
        tail -n 60 "$log"
        return 1
    fi
}

dev_fuzz() {
    local seconds=5 name
    if [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
        seconds=$1
        shift
    fi
    local names=("$@")
    (($#)) || mapfile -t names < <(find tests/tools/fuzz -maxdepth 1 -name '*.c' -printf '%f\n' |
        sed 's/\.c$//' | sort)
    ((${#names[@]})) || return 0
    for name in "${names[@]}"; do
        [[ -f tests/tools/fuzz/$name.c ]] || die "there is no fuzzer tests/tools/fuzz/$name.c"
    done
    configure fuzz
    quietly cmake --build build-fuzz --parallel "$JOBS" --target "${names[@]/#/fuzz_}"
    export -f run_fuzzer
    printf '%s\n' "${names[@]}" | xargs -P "$JOBS" -I NAME bash -c "run_fuzzer NAME $seconds"
}
