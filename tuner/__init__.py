"""Finds the fastest config for each problem, and stores the evidence."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmtune.tuner.tuning.tune import tune
else:

    def __getattr__(name: str) -> object:
        """Loads `tune` on first use, so that the command line starts without torch."""
        if name != "tune":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gemmtune.tuner.tuning.tune import tune

        return tune


__all__ = ["tune"]
