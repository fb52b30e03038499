"""The entry point of `python -m lockstep`."""

import os
import sys

# `python -m` puts the working folder first on the path, where a user's own model.py or model/
# would hide ours.
if os.path.dirname(os.path.dirname(os.path.abspath(__file__))) != os.getcwd():
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.getcwd()]

from lockstep.cli.main import main

main()
