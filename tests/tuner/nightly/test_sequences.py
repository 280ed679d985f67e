"""Random sequences of commands and kills, against a model of the rows in force.

GEMMTUNE_TEST_SEQUENCES=500 runs more of them.
"""

import collections
import os
import random
from pathlib import Path

import pytest

from gemmtune.db import decisions, rows, store
from gemmtune.db.connection import Database
from gemmtune.db.rules import Deny, Forget, Pin
from gemmtune.db.run import Run
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import history
from gemmtune.tuner import tune
from tests.tuner.machine import FAST, INSTANCES, MIDDLING, MS, NS, K, before_first, contender, killed
from tests.tuner.nightly.model import ANY, Cell, Model, Rule, Shape

SEQUENCES, STEPS = int(os.environ.get("GEMMTUNE_TEST_SEQUENCES", "4")), 25
WEIGHTS = {"tune": 3, "two_tunes": 1, "nightly": 4, "upgrade": 2, "accept": 3, "rollback": 3, "pin": 2, "deny": 1}
WEIGHTS |= {"forget": 1, "lift": 2, "import_table": 1, "merge": 3}
OTHER = "other.db"


class Sequence:
    """Each step runs a command, and tells the model."""

    def __init__(self, machine, db, seed):
        self.machine, self.db, self.chance = machine, db, random.Random(seed)
        self.database, self.model, self.other = Database(db, create=True), Model(), Model()
        self.merged = Model()  # the other database's, at the last merge
        self.imported = {}  # by N, the last instance
        self.past = {}  # by run, the model and the table that it left
        self.held_back = []  # the run, N, the rows that it began from, and its own

    def step(self):
        (name,) = self.chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        print("#", name)
        getattr(self, name)()
        self.check(self.model, self.database)
        for run in history.runs(self.database)[-1:]:
            if run.accepted and not run.is_merged:
                self.past.setdefault(run.uuid, (self.model.copy(), list(store.accepted_table(self.database))))

    def check(self, model, database):
        expected, table = model.in_force(), {entry.key.n: entry for entry in store.accepted_table(database)}
        assert table.keys() == expected.keys()
        for n, entry in table.items():
            assert {m: ANY if config is ANY else entry.row(m).config for m, config in expected[n].items()} == expected[
                n
            ]
            assert not any(model.is_denied(row.config) for row in entry.rows)
        assert collections.Counter(listed_rules(database).values()) == collections.Counter(model.rules)

    def command(self, line, status=0, db=None):
        """One in three is first killed. That must leave each entry as it was or as it will be."""
        line, database = f"{line} --db {db or self.db}", Database(db or self.db, create=True)
        print(f"driver {self.machine.driver}, finding {self.machine.finds}: {line}")
        if self.chance.random() < 1 / 3:
            before, printed = by_n(database), None
            with killed(commits=self.chance.randrange(6)):
                printed = self.machine.run(line, status)
            if printed is None:
                print("  was killed, and runs again")
                between, printed = by_n(database), self.machine.run(line, status)
                assert all(between.get(n) in (before.get(n), by_n(database).get(n)) for n in NS)
            return printed
        return self.machine.run(line, status)

    def some(self, values):
        return sorted(self.chance.sample(values, self.chance.randint(1, len(values))))

    def find(self, model):
        self.machine.finds = self.chance.choice([each for each in INSTANCES if not model.is_denied(contender(each, 1))])

    def tuning(self, model, database, n, ms):
        """Whether the gate holds the rows back, and the rows."""
        basis = store.basis(database, self.machine.environment, Int4Key(n, K)).entry
        shape = model.tuning(self.machine, n, ms, {m: basis.row(m).config for m in MS} if basis else {})
        return bool(shape) and model.regresses(self.machine, n), shape

    def settle(self, n, is_held_back, shape):
        if is_held_back:
            self.held_back.append((history.runs(self.database)[-1].uuid, n, self.model.tuned[n], shape))
        elif shape:
            self.model.tuned[n] = shape

    def tune(self):
        self.find(self.model)
        n, ms = self.chance.choice(NS), self.some(MS)
        is_held_back, shape = self.tuning(self.model, self.database, n, ms)
        self.command(tune_line(n, ms), 3 * is_held_back)
        self.settle(n, is_held_back, shape)

    def two_tunes(self):
        """One runs whole while the other is about to store its rows. It must end as if they had taken turns."""
        n, first, second = self.chance.choice(NS), self.chance.choice(MS), self.chance.choice(MS)
        self.find(self.model)
        outer_finds, (is_held_back, outer) = self.machine.finds, self.tuning(self.model, self.database, n, [second])
        if is_held_back or not outer:
            return

        def inner():
            self.find(self.model)
            shape = self.tuning(self.model, self.database, n, [first])[1]
            tune((n, K), m=first, exhaustive=True, retry_failed=True, db=self.db)  # An equal one would resume.
            self.settle(n, False, shape)
            self.machine.finds = outer_finds
            self.settle(n, *self.tuning(self.model, self.database, n, [second]))

        with before_first(Run, "propose", inner):
            self.machine.run(f"{tune_line(n, [second])} --db {self.db}")

    def nightly(self):
        self.find(self.model)
        self.machine.write_job(ns := self.some(NS), ms := self.some(MS))
        stale = {n: [m for m in ms if self.model.is_stale(n, m, self.machine.driver)] for n in ns}
        outcomes = {n: self.tuning(self.model, self.database, n, stale[n]) for n in ns}
        self.command("nightly job.toml", 3 * any(is_held_back for is_held_back, _ in outcomes.values()))
        for n, outcome in outcomes.items():
            self.settle(n, *outcome)
        if (table := list(store.accepted_table(self.database))) or Path("table.json").exists():
            assert list(table_file.read(Path("table.json"))) == table

    def upgrade(self):
        self.machine.upgrade(slows=self.chance.sample(NS, self.chance.randint(0, 1)))

    def accept(self):
        if self.held_back:
            run, n, base, new = self.held_back.pop()
            self.command(f"accept {run} --shape {n}x{K}")
            old = self.model.tuned.get(n, base)
            allowed = {m: [replaced(old, base, new, m, beats=True)] for m in MS}
            self.model.override(n, new if old == base else self.combined(n, allowed, old, new))

    def rollback(self):
        if not self.past:
            return
        then, table = self.past[run := self.chance.choice(list(self.past))]
        ns = NS  # A denial that reaches beyond the selected shapes would stay as it is.
        if self.model.tuned and not (then.of_kind("deny") or self.model.of_kind("deny")) and self.chance.random() < 0.5:
            ns = [self.chance.choice(sorted(self.model.tuned))]
        self.command(f"rollback {run}" + (f" --shape {ns[0]}x{K}" if ns != NS else ""))
        assert [each for each in store.accepted_table(self.database) if each.key.n in ns] == [
            each for each in table if each.key.n in ns
        ]
        holds = [hold for n in ns if (hold := self.model.hold(n, then.tuned.get(n)))]
        rules = list(listed_rules(self.database).values())
        assert {*holds, *(rule for rule in self.model.rules if rule in then.rules)} <= set(rules)
        assert set(rules) <= {*holds, *then.rules, *self.model.rules}
        self.model.tuned = {n: shape for n in NS if (shape := (then if n in ns else self.model).tuned.get(n))}
        self.model.rules = rules

    def pin(self):
        n, span = self.chance.choice(NS), self.chance.choice([(1, 1), (1, 16), (16, 64)])
        config, ms = contender(self.chance.choice(INSTANCES), span[1]), tuple(m for m in MS if span[0] <= m <= span[1])
        line = f"pin {n}x{K} --m {span[0]}-{span[1]} --instance {config.instance} --kbatch {config.kbatch}"
        self.command(line, 2 * self.model.is_denied(config))
        if not self.model.is_denied(config):
            covered = [rule for rule in self.model.of_kind("pin", n) if set(rule.ms) <= set(ms)]
            self.model.lift(covered + self.model.of_kind("forget", n))
            self.model.rules.append(Rule("pin", n, ms, config))
            self.model.tuned.setdefault(n, Shape(self.machine.driver, dict.fromkeys(MS, Cell())))

    def deny(self, model=None, db=None):
        model, rule = model or self.model, Rule("deny", what=self.chance.choice([FAST, MIDDLING]))
        is_pinned = any(each.what.instance == rule.what for n in NS for each in model.of_kind("pin", n))
        self.command(f"deny {rule.what}", 2 * is_pinned, db)
        model.rules += [rule] * (not is_pinned and rule not in model.rules)

    def forget(self):
        n = self.chance.choice(NS)
        self.command(f"forget {n}x{K}", status := int(n not in self.model.in_force()))
        self.model.rules += [Rule("forget", n)] * (not status)

    def lift(self):
        if rules := listed_rules(self.database):
            number = self.chance.choice(list(rules))
            self.command(f"rules --remove {number}")
            self.model.rules.remove(rules[number])

    def import_table(self):
        n, instance = self.chance.choice(NS), self.chance.choice(INSTANCES)
        own = [
            Row(low, high, contender(instance, m), "typed") for low, high, m in ((1, 8, 1), (9, 48, 16), (49, None, 64))
        ]
        Path("typed.json").write_text(table_file.dumps(Table([Entry(self.machine.environment, Int4Key(n, K), own)])))
        self.command("import typed.json")
        self.model.override(n, Shape(self.machine.driver, {m: Cell(contender(instance, m)) for m in MS}))
        self.imported[n] = instance

    def merge(self):
        """The other database is tuned a little first."""
        if self.chance.random() < 0.15:
            self.deny(self.other, OTHER)
        self.find(self.other)
        n, ms = self.chance.choice(NS), self.some(MS)
        is_held_back, theirs = self.tuning(self.other, Database(OTHER, create=True), n, ms)
        self.command(tune_line(n, ms), 3 * is_held_back, OTHER)
        self.command(f"merge {OTHER}")
        self.model.rules += self.other.rules[len(self.merged.rules) :]
        if not is_held_back:
            self.other.tuned[n] = theirs
            self.take(n, self.model.tuned.get(n), self.merged.tuned.get(n), theirs)
        self.merged = self.other.copy()

    def take(self, n, ours, base, theirs):
        held = [m for m in MS if theirs.cells[m].time_us and self.model.is_held(n, m, theirs.driver)]
        if not ours:
            self.model.tuned |= {} if held else {n: theirs}
            return
        allowed = {}
        for m in MS:
            old, new = ours.cells[m], theirs.cells[m]
            if m in held or (not new.time_us and self.model.is_denied(old.config)):
                allowed[m] = [old]
            elif new.time_us and not old.time_us and old.config and old.config.instance == self.imported.get(n):
                is_faster = self.machine.time_us(n, m, new.config) <= self.machine.time_us(n, m, old.config)
                allowed[m] = [replaced(ours, base, theirs, m, beats) for beats in (False, is_faster)]  # if they raced
            else:
                beats = not old.time_us or (new.time_us or 0) < old.time_us
                allowed[m] = [replaced(ours, base, theirs, m, beats)]
        self.model.tuned[n] = self.combined(n, allowed, ours, theirs)

    def combined(self, n, allowed, old, new):
        """Rows from two drivers keep the times of only one, and the model leaves open which."""
        with self.database.reading() as connection:
            (number,) = (each.chosen_id for (key, _), each in decisions.standing(connection).items() if key.n == n)
            entry = rows.entries(connection, [number])[number]
        driver = int(entry.environment.driver)
        assert driver in (old.driver, new.driver)
        cells = {}
        for m, options in allowed.items():
            found = cell_of(entry.row(m))
            options += [Cell(each.config) for each in options if old.driver != new.driver]
            assert found in options or (Cell() in options and not found.time_us)
            cells[m] = found if found in options else Cell()
        return Shape(driver, cells)


def replaced(old, base, new, m, beats):
    """The cell after new rows, which began from `base`, have met the old ones."""
    if base and base.driver == new.driver and new.cells[m] == base.cells[m]:
        return old.cells[m]
    takes_over = (base and old.cells[m] == base.cells[m]) or (new.cells[m].time_us and beats)
    return (new if takes_over else old).cells[m]


def tune_line(n, ms):
    return f"tune --shape {n}x{K} --m {','.join(map(str, ms))} --exhaustive"


def by_n(database):
    return {entry.key.n: entry for entry in store.accepted_table(database)}


def cell_of(row):
    return Cell(row.config, row.timing and round(row.timing.time_us))


def listed_rules(database):
    """By id, as the model writes them."""

    def written(rule):
        if isinstance(rule, Deny):
            return Rule("deny", what=rule.pattern)
        if isinstance(rule, Forget):
            return Rule("forget", rule.key["n"])
        if isinstance(rule, Pin):
            return Rule("pin", rule.key["n"], tuple(filter(rule.row.covers, MS)), rule.row.config)
        cells = {m: cell_of(row) for m in MS for row in rule.rows if row.covers(m)}
        return Rule("hold", rule.key["n"], tuple(cells), (int(rule.environment.driver), frozenset(cells.items())))

    return {each.id: written(each.rule) for each in store.rules(database)}


def play(machine, db, seed):
    sequence = Sequence(machine, db, seed)
    for _ in range(STEPS):
        sequence.step()


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_the_rows_in_force_are_the_models(machine, seed):
    play(machine, "gemmtune.db", seed)


@pytest.mark.slow
def test_the_rows_in_force_are_the_models_on_postgresql(machine, postgresql):
    play(machine, postgresql, SEQUENCES)
