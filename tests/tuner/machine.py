"""A device whose times a test sets, for commands that run in the test's own process."""

import collections
import contextlib
import dataclasses
import io
import itertools
import json
import shlex
from pathlib import Path
from unittest import mock

from gemmtune.db import best_config
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.cli import main
from gemmtune.tuner.measure.worker import Verdict
from tests.tuner.scripted import ENVIRONMENT, InlineLink

K, NS, MS = 1024, (128, 256), (1, 16, 64)
FAST, MIDDLING, SLOW = INSTANCES = ("cpu-64x128x256", "cpu-64x256x256", "cpu-64x512x256")
KBATCHES = dict(zip(MS, (1, 2, 4), strict=True))  # No config is good at two of the M.


def contender(instance, m):
    return Config(instance, KBATCHES[m])


class Killed(BaseException):
    pass


class Machine:
    """At each M three contenders take 100, 120 and 140 us, and all else 1000. The search finds only one of them."""

    def __init__(self):
        self.driver, self.device, self.finds, self.wrong = 1, ENVIRONMENT.device, MIDDLING, ()
        self.slowdown = collections.defaultdict(lambda: 1)
        self.noise = lambda problem, config: 1  # a factor for each time in a race
        self.screened = []
        self.write_job()

    @property
    def environment(self):
        return dataclasses.replace(ENVIRONMENT, device=self.device, driver=str(self.driver))

    def links(self, names):
        return [InlineLink(self)]

    def __call__(self):
        return self

    def time_us(self, n, m, config):
        is_contender = config.instance in INSTANCES and config.kbatch == KBATCHES.get(m)
        return self.slowdown[n] * (100 + 20 * INSTANCES.index(config.instance) if is_contender else 1000)

    def prepare(self, *arguments):
        pass

    def screen(self, problem, configs):
        self.screened += ((problem.key.n, problem.m, config) for config in configs)
        hidden = set(INSTANCES) - {self.finds}
        return [self._measure("screen", problem, each, 99 if each.instance in hidden else 1) for each in configs]

    def race(self, problem, configs):
        return [self._measure("race", problem, each, self.noise(problem, each)) for each in configs]

    def audit(self, problem, configs):
        return [self._measure("audit", problem, each, 1) for each in configs]

    def verify(self, entry):
        return [Verdict(entry.key, row, "wrong" if row.config.instance in self.wrong else None) for row in entry.rows]

    def _measure(self, stage, problem, config, factor):
        time_us, source = (
            factor * self.time_us(problem.key.n, problem.m, config),
            catalog.source_hash(problem.key, config),
        )
        if config.instance in self.wrong:
            return Measurement(problem, config, source, stage, error=9.0, failure="wrong result")
        return Measurement(problem, config, source, stage, (time_us, time_us + 0.1) * 2, 50, 0.1)

    def upgrade(self, slows=()):
        """A new driver, under which the shapes with these N take four times as long."""
        self.driver += 1
        self.slowdown |= {n: 4 * self.slowdown[n] for n in slows}

    def write_job(self, ns=NS, ms=MS, outputs=""):
        shapes = [f"{n}x{K}" for n in ns]
        Path("job.toml").write_text(f"trials = 99\n[output]\n{outputs}\n[[tune]]\nshapes = {shapes}\nm = {list(ms)}")

    def run(self, line, status=0):
        """A command's standard output, or its standard error if it fails with 2. Both are kept."""
        self.out, self.err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(self.out), contextlib.redirect_stderr(self.err):
            try:
                main(shlex.split(line))
            except SystemExit as stop:
                code = stop.code
        assert code == status, (line, self.out.getvalue(), self.err.getvalue())
        return (self.err if status == 2 else self.out).getvalue()

    def json(self, line, status=0):
        return json.loads(self.run(f"{line} --json", status))

    def tune(self, finds, n=128, ms=MS, options="", status=0):
        self.finds = finds
        return self.run(f"tune --shape {n}x{K} --m {','.join(map(str, ms))} --exhaustive {options}", status)

    def nightly(self, finds, options="", status=0):
        """Its summary."""
        self.finds = finds
        return self.json(f"nightly job.toml {options}", status)

    def serving(self, n=128, **source):
        """The instance at each M."""
        return [best_config(m, n, K, **source).instance for m in MS]


@contextlib.contextmanager
def killed(commits):
    """What runs within dies in a write transaction, after this many have been committed."""
    writing, count = Database.writing, itertools.count()

    @contextlib.contextmanager
    def dying(database):
        with writing(database) as connection:
            yield connection
            if next(count) >= commits:
                raise Killed

    with mock.patch.object(Database, "writing", dying), contextlib.suppress(Killed):
        yield


@contextlib.contextmanager
def before_first(owner, method, action):
    """Runs `action` as another process might, just before the method is first called."""
    original = getattr(owner, method)

    def hook(*arguments, **keywords):
        setattr(owner, method, original)
        action()
        return original(*arguments, **keywords)

    with mock.patch.object(owner, method, hook):
        yield
