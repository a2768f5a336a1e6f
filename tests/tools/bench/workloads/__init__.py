"""Importing this registers every workload."""

from . import (  # noqa: F401
    experts,
    expressions,
    gateway,
    memory,
    patching,
    quantised,
    scaling,
    serving,
)
