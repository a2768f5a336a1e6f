"""Plants faults in a small project that has our layout, and has .dev/layers.py find each."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[3] / ".dev/layers.py"
CMAKE = """
cmake_minimum_required(VERSION 3.22)
project(planted C)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
file(GLOB_RECURSE sources engine/*.c server/*.c client/*.c)
add_library(everything OBJECT ${sources})
"""


def calling(path, *callees):
    """A source and its header, with one function, which is named after the file."""
    name = Path(path).name
    calls = "".join(f"void lt_{callee}(void); lt_{callee}(); " for callee in callees)
    return {
        f"{path}.c": f"void lt_{name}(void) {{ {calls}}}\n",
        f"{path}.h": f"void lt_{name}(void);\n",
    }


def circle(folder, name, size):
    files = {}
    for i in range(size):
        files |= calling(f"{folder}/{name}{i}", f"{name}{(i + 1) % size}")
    return files


# All that the rules allow, up to their limits.
SOUND = {
    "engine/model/modules.h": "typedef enum {\n LT_Q_PROJ,\n LT_MODULE_COUNT,\n} lt_module;\n",
    "engine/model/sites.h": "#define LT_FIRST_POINTS (LT_AT_KEYS + 1)\n",
    "engine/model/rope.h": '// LT_AT_KEYS + 1\n#define LT_NOTE "LT_Q_PROJ < 2"\n',
    "engine/base/rows.h": "#define LT_ROW(x) x\n#undef LT_ROW\ntypedef LT_LIST(int) lt_ints;\n",
    "engine/ops/rows.h": "#define LT_ROW(x) 1\n#undef LT_ROW\ntypedef LT_LIST(char) lt_chars;\n",
    **calling("engine/base/arena"),
    **calling("engine/cpu/kernel", "arena"),
    **calling("engine/trace/expr/term", "arena"),
    **calling("engine/trace/lanes/lane", "term"),
    **calling("engine/runtime/engine", "kernel", "lane"),
    **calling("server/serve", "engine"),
    **circle("engine/model/load", "loader", 3),
    **circle("engine/trace/compile", "binder", 8),
    **circle("engine/runtime/step", "stepper", 4),
}

# The files to add, by the start of the line that must then be reported.
FAULTS = {
    "engine/base/up.h may not include engine/ops/rows.h": {
        "engine/base/up.h": '#include "ops/rows.h"\n'
    },
    "client/thin.c may not use lt_term of": calling("client/thin", "term"),
    "engine/runtime/loop.c may not use lt_kernel of": calling("engine/runtime/loop", "kernel"),
    "server/direct.c may not use lt_kernel of": calling("server/direct", "kernel"),
    "engine/trace/plan/early.c may not use lt_lane": calling("engine/trace/plan/early", "lane"),
    "engine/model/top.c may not use lt_loader0": calling("engine/model/top", "loader0"),
    "a circle of calls has 4 files, and 3 are": circle("engine/model/forward", "layer", 4),
    "a circle of calls has 9 files, and 8 are": circle("engine/trace/gradient", "pass", 9),
    "a circle of calls has 5 files, and 4 are": circle("engine/runtime/core", "part", 5),
    "a circle of calls crosses a folder: client/cli/ping.c client/lib/pong.c": {
        **calling("client/cli/ping", "pong"),
        **calling("client/lib/pong", "ping"),
    },
    "engine/trace/hidden.c has functions that": {"engine/trace/hidden.c": "void lt_hid(void) {}\n"},
    "lt_twin is defined more than once": calling("server/twin") | calling("client/twin"),
    "lt_ints is defined more than once": {"server/ints.h": "typedef struct {\n} lt_ints;\n"},
    "LT_Q_PROJ is defined more than once": {"server/macro.h": "#define LT_Q_PROJ 0\n"},
    "server/range.h:2 depends on the order of LT_AT_KEYS": {"server/range.h": "\np >= LT_AT_KEYS"},
    "server/sum.h:1 depends on the order of LT_Q_PROJ": {"server/sum.h": "LT_Q_PROJ + i"},
}


class Layers(unittest.TestCase):
    def check(self, *planted):
        with tempfile.TemporaryDirectory() as root:
            for files in ({"CMakeLists.txt": CMAKE}, SOUND, *planted):
                for path, text in files.items():
                    Path(root, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(root, path).write_text(text)
            subprocess.check_output(["cmake", "-G", "Ninja", "-B", "build"], cwd=root)
            command = [sys.executable, SCRIPT, "build"]
            result = subprocess.run(command, cwd=root, stderr=subprocess.PIPE, text=True)
        self.assertEqual(result.returncode, bool(planted), result.stderr)
        return result.stderr.splitlines()

    def test_a_sound_project_passes(self):
        self.assertEqual(self.check(), [])

    def test_each_fault_is_reported_and_nothing_else(self):
        lines = self.check(*FAULTS.values())
        found = [next((it for it in FAULTS if line.startswith(it)), line) for line in lines]
        self.assertCountEqual(found, FAULTS)

    def test_a_new_folder_must_be_given_a_place(self):
        lines = self.check({"engine/new/a.h": "", "engine/trace/new/b.h": ""})
        self.assertEqual(
            [line.split()[0] for line in lines], ["engine/new/a.h", "engine/trace/new/b.h"]
        )


if __name__ == "__main__":
    unittest.main()
