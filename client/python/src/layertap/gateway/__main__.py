import sys

try:
    from ._command import main
except ModuleNotFoundError as error:
    sys.exit(f"the gateway needs {error.name}: pip install 'layertap[gateway]'")

sys.exit(main())
