from dataclasses import replace

import pytest


@pytest.fixture
def faster_interpreter(monkeypatch):
    """Spare the interpreter two costs that change no result.

    It patches `triton.language` anew at each call of a device function, though once in a launch is
    enough for each module. And it works out whether every integer operation overflows, but asserts
    that only when debugging.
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

    monkeypatch.setattr(function, "run", run)
    monkeypatch.setattr(function, "__call__", call)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
