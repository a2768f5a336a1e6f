"""Lists what programs may rely on in the clients and the programs' flags, a line for each fact.

    PYTHONPATH=client/python/src python tests/client/python/public_api.py . build

At a release, this output replaces tests/client/released/api.txt.
"""

import ctypes
import inspect
import re
import subprocess
import sys
from pathlib import Path

import layertap

MADE_BY_USERS = ["Capture", "Edit", "Generation", "Operand", "Run"]


def c_lines(root, build):
    header = (root / "client/include/layertap.h").read_text()
    code = " ".join(re.sub(r"//.*|^#.*", "", header, flags=re.MULTILINE).split())
    library = ctypes.CDLL(build / "liblayertap.so")
    for result, name, parameters in re.findall(r"([\w *]+?)(layertap_\w+)\(([^)]*)\);", code):
        if hasattr(library, name):
            types = re.sub(r"(?<=[\w*]) ?\b\w+(?=,|$)", "", parameters)
            yield f"c {result.lstrip()}{name}({types})"
    for body, name in re.findall(r"typedef enum \{([^}]*)\} (\w+);", code):
        value = -1
        for member, given in re.findall(r"(\w+)(?: = (\d+))?", body):
            value = int(given or value + 1)
            yield f"c {name} {member} = {value}"
    # Members are only ever added at the end, so that compiled programs find theirs.
    for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", code):
        members = [
            kind + member.strip()
            for kind, listed in re.findall(r" ((?:const )?\w+ )([^;]+);", body)
            for member in listed.split(",")
        ]
        yield from (f"c {name} member {i} is {member}" for i, member in enumerate(members))


def parameter_lines(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"python {name} takes further keywords"
            continue
        yield f"python {name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            yield f"python {name} can do without {parameter.name}"


def class_lines(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("layertap")]
    for base in kind.__mro__[1:]:
        if base.__module__ in ("builtins", "numpy") or base.__name__ in layertap.__all__:
            yield f"python {name} is a {base.__name__}"
    if name in MADE_BY_USERS:
        yield from parameter_lines(name, kind)
    members = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    for member in sorted(members):
        is_function = inspect.isfunction(getattr(kind, member, None))
        if not member.startswith("_"):
            yield f"python {name}.{member}"
            if is_function:
                yield from parameter_lines(f"{name}.{member}", getattr(kind, member))
        elif member in ("__enter__", "__getitem__", "__iter__", "__len__"):
            yield f"python {name}.{member}"


def python_lines():
    for name in layertap.__all__:
        yield f"python {name}"
        named = getattr(layertap, name)
        yield from (class_lines if inspect.isclass(named) else parameter_lines)(name, named)


def help_of(*command):
    return subprocess.check_output([*command, "--help"], text=True)


def flag_lines(name, text):
    flags = r"^  (?:(-\w), |    )?(--[\w-]+)(?: (\S+))?"
    for letter, flag, value in re.findall(flags, text, re.MULTILINE):
        yield f"{name} {flag}"
        if letter:
            yield f"{name} {letter} is {flag}"
        if re.fullmatch(r"[a-z0-9_]+(\|[a-z0-9_]+)+", value):
            yield from (f"{name} {flag} {choice}" for choice in value.split("|"))


def program_lines(build):
    yield from flag_lines("layertap-server", help_of(build / "layertap-server"))
    commands = help_of(build / "layertap").partition("Commands:\n")[2].partition("\n\n")[0]
    for command in re.findall(r"^  (\w+)", commands, re.MULTILINE):
        yield f"layertap {command}"
        yield from flag_lines(f"layertap {command}", help_of(build / "layertap", command))


def public_api(root, build):
    return [*c_lines(root, build), *python_lines(), *program_lines(build)]


if __name__ == "__main__":
    print(*public_api(*(Path(word).resolve() for word in sys.argv[1:])), sep="\n")
