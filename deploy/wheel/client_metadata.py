"""A plug-in of scikit-build-core, which gives the whole package the Python client's needs."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which scikit-build-core brings


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    client = tomllib.loads(Path("client/python/pyproject.toml").read_text("utf-8"))["project"]
    return {
        "requires-python": client["requires-python"],
        "dependencies": client["dependencies"],
        "optional-dependencies": client["optional-dependencies"] | settings["more-extras"],
    }
