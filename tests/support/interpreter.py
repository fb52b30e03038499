"""Spares Triton's interpreter two costs that change no result."""

from dataclasses import replace

# As a sitecustomize.py, this does the same for a server's ranks.
FOR_RANKS = """
import os, sys
if "-u" in sys.orig_argv:
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append({root!r})
    from tests.support.interpreter import speed_up
    sys.path.pop()
    speed_up(setattr)
"""


def speed_up(replace_attribute):
    """It patches `triton.language` anew at each call of a device function, though once in a launch
    is enough for each module. And it works out whether every integer operation overflows, but
    asserts that only when debugging.
    """
    from triton.runtime import interpreter

    function, patched_modules = interpreter.InterpretedFunction, set()
    launch, patch_and_call = function.run, function.__call__

    def run(self, *arguments, **options):
        patched_modules.clear()
        return launch(self, *arguments, **options)

    def call(self, *arguments, **options):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **options)
        patched_modules.add(self.fn.__module__)
        return patch_and_call(self, *arguments, **options)

    replace_attribute(function, "run", run)
    replace_attribute(function, "__call__", call)
    builder = interpreter.interpreter_builder
    replace_attribute(builder, "options", replace(builder.options, sanitize_overflow=False))
