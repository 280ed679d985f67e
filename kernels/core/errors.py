"""The errors that gemmtune raises on purpose."""


class InputError(ValueError):
    """A caller's mistake. The message is one line that names the cause."""


class CompileError(RuntimeError):
    """An instance that cannot be built, or that would run badly."""


class NotTunedError(LookupError):
    """A query that matches nothing."""


class TuningError(RuntimeError):
    """A problem for which no config gives a right result."""
