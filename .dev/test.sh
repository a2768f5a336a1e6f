# ./dev test, ./dev differential and ./dev fuzz.

# Without abort_on_error, a leak does not fail a Criterion test.
export ASAN_OPTIONS=abort_on_error=1${ASAN_OPTIONS:+:$ASAN_OPTIONS}
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1${UBSAN_OPTIONS:+:$UBSAN_OPTIONS}
export TSAN_OPTIONS=ignore_noninstrumented_modules=1:halt_on_error=1${TSAN_OPTIONS:+:$TSAN_OPTIONS}

# A folder with a TAP file, KIND.SUITE, for each suite that this run of ./dev test has finished.
outcomes=

# Prints how many tests passed, failed and were skipped in these TAP files.
count_outcomes() {
    awk '/^ok.*# SKIP/ { skip++; next } /^ok/ { ok++ } /^not ok/ { bad++ }
         END { print ok + 0, bad + 0, skip + 0 }' /dev/null "$@"
}

# One line for each reason, with the test's name if it is the only one.
list_skips() {
    awk -F ' *# SKIP *' '/^ok.*# SKIP/ { count[$2]++; name[$2] = substr($1, 6) }
        END { for (why in count)
                  print "      skipped", (count[why] > 1 ? count[why] " tests" : name[why]) ":", why }' "$1"
}

# A test may be skipped in one kind of build if it runs in another. Otherwise its reason must start
# with one of these.
ALLOWED_SKIPS=(
    "no GPU"
    "this processor lacks the instructions"
    "this process cannot choose its memory nodes"
    "the hub cannot be reached"
)
((EUID == 0)) || ALLOWED_SKIPS+=("only root can")

# Lists the tests in these files of outcomes that ran nowhere, and have no allowed reason.
unexpected_skips() {
    local IFS='|'
    awk -F ' *# SKIP *' -v allowed="^(${ALLOWED_SKIPS[*]})" '/^(not )?ok/ {
            suite = FILENAME; sub(/.*\./, "", suite)
            split(substr($1, index($1, " - ") + 3), words, " ")
            test = suite " " words[1]
            if (NF == 1 || $2 ~ allowed) excused[test]; else reason[test] = $2
        }
        END { for (test in reason) if (!(test in excused)) print test ": " reason[test] }' "$@" | sort
}

# run_suite KIND FOLDER NAME: runs one CTest entry, and prints its counts. Criterion and pytest report
# each of their tests in a TAP file; any other entry counts as one test.
run_suite() {
    local tap=$2/results/$3.tap log=$2/results/$3.log outcome=$outcomes/$1.$3
    local start=$SECONDS status=0 ok bad skip
    rm -f "$tap"
    ctest --test-dir "$2" -R "^$3\$" --timeout 900 --verbose &>"$log" || status=$?
    if [[ -f $tap ]]; then
        sed '/# SKIP test was skipped$/d' "$tap" # which is how Criterion lists those that a filter leaves out
    elif grep -q '(Skipped)$' "$log"; then
        echo "ok - $3 # SKIP $(sed -n 's/^[0-9]*: skipped: //p' "$log")"
    elif ((status == 0)); then
        echo "ok - $3"
    fi >"$outcome"
    if ((status != 0)) && ! grep -q '^not ok' "$outcome"; then echo "not ok - $3" >>"$outcome"; fi
    read -r ok bad skip < <(count_outcomes "$outcome")
    {
        flock 9 # which keeps the lines of one suite together
        if ((bad)); then sed 's/^[0-9]*: //' "$log"; fi
        printf '  %-22s %4d ok %3d failing %3d skipped %4d s\n' "$3" "$ok" "$bad" "$skip" \
            $((SECONDS - start))
        list_skips "$outcome"
    } 9<"$outcomes"
}

# run_suites KIND FOLDER NAME...: several at a time, since many of them keep only one core busy.
run_suites() {
    export outcomes
    export -f run_suite count_outcomes list_skips
    printf '%s\n' "${@:3}" | xargs -P "$JOBS" -n 1 bash -c 'run_suite "$@"' - "$1" "$2"
}

# build_for_tests KIND TARGET...: a build that fails counts as a test that does.
build_for_tests() {
    quietly cmake --build "$(folder_of "$1")" --parallel "$JOBS" --target "${@:2}" && return
    echo "  the $1 build failed"
    echo "not ok - build" >"$outcomes/$1.build"
    return 1
}

# Kinds that build and run only some suites, unless others are named.
declare -A KIND_SUITES=([threads]=server ["emulated-sanitized"]="emulator cuda")

# For the machine_code suite, where the toolkit lacks them. tests/engine/cuda/CMakeLists.txt looks there.
need_disassembler() {
    has cuobjdump || [[ -x /usr/local/cuda/bin/cuobjdump || -n ${LAYERTAP_NO_INSTALL:-} ]] ||
        need_wheels disassembler nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
}

# Installs what these suites need beforehand: where sudo can be seen to ask, where no suite's time
# limit applies, and not from two suites at once.
need_for_suites() {
    local suite
    for suite; do
        case $suite in
        python | cookbook | differential) [[ -n ${LAYERTAP_TEST_PYTHON:-} ]] || need_torch ;;&
        python | cookbook) need_nginx ;;
        client) need shells ;;
        neon) need neon ;;
        layers) need_python ;;
        machine_code) need_disassembler ;;
        esac
    done
}

# test_kind KIND [SUITE...]
test_kind() {
    local kind=$1 built=$1 folder suite known targets=(all)
    shift
    echo "== $kind"
    if [[ $kind == threads ]]; then
        # Criterion cannot start under ThreadSanitizer, so plain suites drive servers that have it.
        configure threads
        build_for_tests threads layertap-server rigged-server || return 0
        local -x LAYERTAP_SERVER=$PWD/build-threads/layertap-server
        local -x LAYERTAP_TEST_RIGGED_SERVER=$PWD/build-threads/tests/server/rigged-server
        built=plain
    fi
    folder=$(folder_of "$built")
    configure "$built"
    mapfile -t known < <(ctest --test-dir "$folder" -N | sed -n 's/^ *Test *#[0-9]*: //p')
    for suite; do
        [[ " ${known[*]} " == *" $suite "* ]] ||
            die "the $kind build has no suite '$suite'; choose from ${known[*]}"
    done
    if (($# == 0)) && [[ -v KIND_SUITES[$kind] ]]; then
        read -ra known <<<"${KIND_SUITES[$kind]}"
        targets=("${known[@]/#/test_}")
    fi
    (($#)) || set -- "${known[@]}"
    need_for_suites "$@"
    build_for_tests "$built" "${targets[@]}" || return 0
    run_suites "$kind" "$folder" "$@"
}

dev_test() {
    local kind unexpected='' passed failed skipped
    need build test
    outcomes=$(mktemp -d)
    trap 'rm -rf "$outcomes"' EXIT
    if is_kind "${1:-}"; then
        test_kind "$@"
    elif (($#)); then
        test_kind plain "$@"
    else
        for kind in plain sanitized threads emulated emulated-sanitized; do test_kind $kind; done
        unexpected=$(unexpected_skips "$outcomes"/*)
    fi
    [[ -z $unexpected ]] || printf 'These tests should have run, and no build ran them:\n%s\n' "$unexpected"
    read -r passed failed skipped < <(count_outcomes "$outcomes"/*)
    echo "$passed passed, $failed failed, $skipped skipped"
    [[ $failed == 0 && -z $unexpected ]]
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
