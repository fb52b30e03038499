"""Makes the slow imports, such as torch's, cheaper."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempt the modules imported inside this block from garbage collection.

    Walking torch's many objects would slow start-up, and later stall steps.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
