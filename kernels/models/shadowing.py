"""transformers imports Hugging Face's package `kernels`, and a folder of gemmtune's checkout has that name."""

import importlib
import sys
from pathlib import Path


def import_the_real_kernels() -> None:
    """Call it before transformers builds a model. It acts only where a checkout is on Python's path."""
    path = sys.path.copy()
    others = [each for each in path if not Path(each, "kernels", "models", Path(__file__).name).exists()]
    if others == path or "kernels" in sys.modules:
        return
    sys.path[:] = others
    try:
        importlib.import_module("kernels")
    except ImportError:
        sys.modules["kernels"] = None  # type: ignore[assignment]  # Python's mark for a module that is absent.
    finally:
        sys.path[:] = path
