"""The changes that users make by hand. Each is a run of its own, and one transaction."""

from collections.abc import Iterable, Sequence

from gemmtune.db import decisions
from gemmtune.db.connection import Database
from gemmtune.db.editor import Changes, Editor, State, with_rules
from gemmtune.db.rules import Deny, Forget, Hold, Pin, Rules, StoredRule
from gemmtune.db.run import Run
from gemmtune.db.selectors import Place, Selectors, describe
from gemmtune.db.three_way import merge_rows
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError, NotTunedError
from gemmtune.kernels.core.table import Entry, Table, aligned, rejoined

SHORTEST_RUN = 8  # Fewer digits than this are a rule's number.


def rollback(database: Database, run: str, selectors: Selectors) -> Changes:
    """Puts the entries back as that run left them, and keeps what they replace from being tuned again."""
    with Run(database, "rollback").editing() as editor:
        end = decisions.run_end(editor.connection, run, database.name)
        everywhere = {**decisions.standing(editor.connection), **end.accepted}
        places = _selected(selectors, everywhere, f"{database.name} has nothing tuned")
        if end.held_back and not any(each.run == end.uuid for each in end.accepted.values()):
            raise InputError(f"run {run} put no rows in force; `gemmtune accept {run}` publishes those it held back")
        targets = {place: editor.state_after(end.accepted.get(place)) for place in places}
        _restore_rules(editor, Rules.read(editor.connection, end.at), targets, everywhere.keys() - targets.keys())
        for place, target in targets.items():
            _hold_off(editor, editor.state(place).chosen, target.chosen)
            editor.put(place, State(target.chosen, with_rules(editor.connection, target.in_force, editor.rules)))
    return editor.changes


def accept(database: Database, run: str, selectors: Selectors) -> Changes:
    """Publishes the rows that a run held back. What was tuned at other M since then stays."""
    with Run(database, "accept").editing() as editor:
        held = decisions.run_end(editor.connection, run, database.name).held_back
        places = _selected(selectors, held, f"run {run} held back nothing")
        if wrong := [held[place] for place in places if held[place].verdict == "fault"]:
            cause = f"{describe(*wrong[0].place)} was held back for a fault: {wrong[0].reasons[0]}"
            raise InputError(f"{cause}. Only regressions can be accepted; select those, or tune it again")
        for decision in (held[place] for place in places):
            new, old = editor.entry(decision.chosen_id), editor.state(decision.place).chosen
            if new and old and decision.proposal_id:
                base = editor.proposal(decision.proposal_id)[1]
                new = merge_rows(old, base, new, beats=lambda *_: True, is_barred=lambda *_: False)
            _override(editor, new or old)
    return editor.changes


def import_table(database: Database, table: Table) -> Changes:
    with Run(database, "import").editing() as editor:
        for entry in table:
            if entry != (state := editor.state(entry.place)).in_force:
                _override(editor, _beneath_rules(entry, state))
    return editor.changes


def pin(run: Run, rule: Pin, default: Entry) -> Changes:
    """`run` has checked the rule's config. `default` goes beneath it if the key was never tuned."""
    with run.editing() as editor:
        rules = editor.rules.on(*default.place)
        if denial := rules.denial(rule.row.config):
            raise InputError(f"{denial} bars this instance; lift it with `gemmtune rules --remove {denial.id}`")
        editor.lift(rules.of_kind(Forget))
        editor.lift(each for each in rules if isinstance(each.rule, Pin) and _is_covered(each.rule, rule))
        editor.add_rule(rule)
        editor.choose(default.place, editor.state(default.place).chosen or default)
    return editor.changes


def deny(database: Database, pattern: str, selectors: Selectors, reason: str = "") -> Changes:
    if not pattern.strip():
        raise InputError("a pattern is an instance's name, in which * stands for any text; this one is blank")
    with Run(database, "deny").editing() as editor:
        places = decisions.standing(editor.connection)
        rule = Deny(pattern.strip(), selectors.values, bool(selectors.on_named_device(places)), reason=reason)
        for place in (place for place in places if rule.applies(*place)):
            for each in editor.rules.on(*place):
                if isinstance(each.rule, Pin) and rule.bars(each.rule.row.config):
                    raise InputError(f"{each} uses such an instance; lift it with `gemmtune rules --remove {each.id}`")
        editor.add_rule(rule)
        editor.apply_rules()
    return editor.changes


def forget(database: Database, selectors: Selectors, reason: str = "") -> Changes:
    with Run(database, "forget").editing() as editor:
        found = decisions.standing(editor.connection)
        in_force = [place for place, each in found.items() if each.result_id]
        for place in _selected(selectors, in_force, f"{database.name} has nothing in force"):
            if entry := editor.entry(found[place].result_id):
                editor.add_rule(Forget(entry.key.op, entry.key.identity, entry.environment, reason=reason))
        editor.apply_rules()
    return editor.changes


def lift(database: Database, names: Sequence[str]) -> Changes:
    """Each name is a rule's number, or the start of a run's uuid for all the rules that it set."""
    with Run(database, "rules").editing() as editor:
        rules = editor.rules
        for name in names:
            if not (named := [each for each in rules if _is_named(each, name)]):
                raise InputError(f"no rule {name!r} stands in {database.name}; `gemmtune rules` lists those that do")
            editor.lift(each for each in named if each in editor.rules)
        editor.apply_rules()
    return editor.changes


def _is_named(rule: StoredRule, name: str) -> bool:
    return name == str(rule.id) or (len(name) >= SHORTEST_RUN and rule.run.startswith(name))


def _selected(selectors: Selectors, places: Iterable[Place], lack: str) -> list[Place]:
    if not (found := selectors.among(places)):
        raise NotTunedError(lack + selectors.scope)
    return found


def _override(editor: Editor, chosen: Entry | None) -> None:
    """The latest override of an entry lifts the rules that kept it, or these rows, out of force."""
    if chosen:
        editor.lift(each for each in editor.rules.on(*chosen.place) if _keeps_out(each, chosen))
        editor.choose(chosen.place, chosen)


def _keeps_out(stored: StoredRule, chosen: Entry) -> bool:
    if isinstance(rule := stored.rule, Hold):
        return rule.environment == chosen.environment and any(own.is_like(chosen.row(own.m_min)) for own in rule.rows)
    return isinstance(rule, Forget)


def _beneath_rules(entry: Entry, state: State) -> Entry:
    """An exported table holds pins and substitutes too. They stay what they are, so that they can still be lifted."""
    if not (state.chosen and state.in_force and state.in_force.environment == entry.environment):
        return entry
    parts = aligned(entry.rows, state.in_force.rows, state.chosen.rows)
    rows = (under if new == shown else new for new, shown, under in parts)
    return Entry(entry.environment, entry.key, rejoined(filter(None, rows)))


def _is_covered(old: Pin, new: Pin) -> bool:
    return new.row.covers(old.row.m_min) and new.row.covers(old.row.m_max or MAX_M)


def _restore_rules(editor: Editor, then: Rules, targets: dict[Place, State], others: Iterable[Place]) -> None:
    """Only as far as the rows need it, and never a rule that reaches beyond the selected entries."""
    beyond = {each.id for place in others for each in [*then.on(*place), *editor.rules.on(*place)]}
    for place, (chosen, in_force) in targets.items():
        pins = editor.rules.on(*place).of_kind(Pin)
        if [each.rule for each in pins] != [each.rule for each in then.on(*place).of_kind(Pin)]:
            editor.lift(pins)  # Those that stay are set again, since a later pin covers an earlier one.
        for each in then.on(*place).of_kind(Pin, Deny, Forget):
            if each.id not in beyond and (isinstance(each.rule, Pin) or _alters(editor, each, chosen)):
                editor.add_rule(each.rule)
        editor.lift(
            each
            for each in editor.rules.on(*place)
            if each.id not in beyond and each.rule not in (old.rule for old in then)
            if _alters(editor, each, in_force) or (chosen and isinstance(each.rule, Hold) and _keeps_out(each, chosen))
        )


def _alters(editor: Editor, rule: StoredRule, entry: Entry | None) -> bool:
    if entry and isinstance(rule.rule, Deny):
        return any(rule.rule.bars(row.config) for row in entry.rows)
    return with_rules(editor.connection, entry, Rules([rule])) != entry


def _hold_off(editor: Editor, undone: Entry | None, restored: Entry | None) -> None:
    if undone:
        kept = restored.rows if restored and restored.environment == undone.environment else ()
        if rows := rejoined(row for row, old in aligned(undone.rows, kept) if row and row.timing and row != old):
            editor.add_rule(Hold(undone.key.op, undone.key.identity, undone.environment, rows))
