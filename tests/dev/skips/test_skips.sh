#!/usr/bin/env bash
# Has ./dev test's own functions run suites that pass, fail and skip, and checks what they conclude.
set -euo pipefail
# shellcheck source=.dev/test.sh
source "$(dirname "$0")/../../../.dev/test.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
outcomes=$scratch/outcomes JOBS=2
mkdir -p outcomes results

cat >CTestTestfile.cmake <<'END'
add_test(many cp tap results/many.tap)
add_test(passes true)
add_test(fails false)
add_test(crashes sh -c "echo 'ok - first' >results/crashes.tap; exit 1")
add_test(skips sh -c "echo 'skipped: no tool'; exit 77")
set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 77)
END
cat >tap <<'END'
ok - a::elsewhere  # SKIP needs the emulator
ok - a::nowhere  # SKIP zsh is not installed
ok - a::allowed  # SKIP no GPU
ok - a::filtered  # SKIP test was skipped
END
run_suites plain . many passes fails crashes skips
echo 'ok - a::elsewhere (0.01s)' >tap
run_suites emulated . many
echo 'ok - a::nowhere (0.01s)' >outcomes/plain.another_suite

diff - <(count_outcomes outcomes/*) <<<"4 2 4"
diff - <(unexpected_skips outcomes/*) <<'END'
many a::nowhere: zsh is not installed
skips skips: no tool
END
