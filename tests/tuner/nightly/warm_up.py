"""Imported by the process that runs are forked from, so that none of them pays for imports and first uses."""

import gc
import tempfile
from pathlib import Path

from gemmtune.tuner.tuning import tuning_run
from tests.tuner.nightly.conftest import JOB, Site, UntrainedRanker

tuning_run.trained_ranker = UntrainedRanker
with tempfile.TemporaryDirectory() as folder:
    site = Site(Path(folder))
    site.write(JOB)
    site.nightly()
gc.freeze()  # A collection in a child would copy every page.
