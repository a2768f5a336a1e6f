"""Importing this registers every workload."""

from . import experts, expressions, patching, quantised, scaling, serving  # noqa: F401
