"""Python runs this first in each process on the stand-in. It prepares those that are ranks."""

import os

if "LOCAL_RANK" in os.environ and os.environ.get("STAND_IN_RANK") != os.environ["LOCAL_RANK"]:
    os.environ["STAND_IN_RANK"] = os.environ["LOCAL_RANK"]  # A rank's children are no ranks.
    from tests.stand_in import inside

    inside.prepare()
