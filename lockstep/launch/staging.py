"""Names the folder in which a host keeps the tensors that a trainer has sent."""

import os
import secrets
import tempfile


def new_staging_folder() -> str:
    """The ranks make the folder once they need it, and whoever outlives them removes it."""
    return os.path.join(tempfile.gettempdir(), f"lockstep-weights-{secrets.token_hex(8)}")
