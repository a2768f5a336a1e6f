"""Importing this registers every workload."""

from . import experts, expressions, gateway, patching, quantised, scaling, serving  # noqa: F401
