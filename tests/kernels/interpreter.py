"""Triton's interpreter, without the work that it repeats or throws away. That is over half of its time."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def speed_up(monkeypatch):
    # It would find each integer operation's overflows for an assertion, which it then skips.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # It would build its table of types for every operation.
    to_numpy = interpreter._get_np_dtype
    of_scalar = cache(to_numpy)
    monkeypatch.setattr(
        interpreter, "_get_np_dtype", lambda kind: to_numpy(kind) if kind.scalar.is_ptr() else of_scalar(kind.scalar)
    )

    # It would put its own functions in the language again for every call within a kernel.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched_for.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
