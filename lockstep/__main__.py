"""The entry point of `python -m lockstep`."""

import sys

# `python -m` puts the working folder first on the path, where a user's file could hide a library.
if not sys.flags.safe_path:
    del sys.path[0]

from lockstep.cli.main import main

main()
