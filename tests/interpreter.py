"""Takes two kinds of wasted work out of Triton's interpreter. Neither changes a result."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    _skip_unread_overflow_checks()
    _patch_the_language_once_per_launch()


def _skip_unread_overflow_checks():
    """Each integer operation is done again in 64 bits, for an assertion that only debug reads."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """At each call within a kernel, such as `tl.sum`, it searches all of Triton for built-ins."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patches_by_module = {}

    def patch_once(function):
        if function.__module__ not in patches_by_module:
            patches_by_module[function.__module__] = patch_language(function)
        return patches_by_module[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        patches_by_module.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
