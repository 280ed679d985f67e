"""Says, once, where a table does not serve as its user expects."""

import warnings
from collections.abc import Hashable, Iterator, Sequence

from gemmtune.kernels.core.problem import Config, Device, Environment, Key
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.dispatch import catalog


class TableWarnings:
    def __init__(self) -> None:
        self._settled: set[Hashable] = set()
        self._missed: set[Key] = set()

    def unusable(self, config: Config, reason: str) -> None:
        self._warn_once(config.instance, f"gemmtune cannot use {config}: {reason}. It falls back; tune again.")

    def if_stale(self, entry: Entry, m: int, now: Environment, is_shipped: bool) -> None:
        then, row = entry.environment, entry.row(m)
        changes = {
            "kernel source": row.source not in ("", catalog.source_hash(entry.key, row.config)),
            # Hardly anyone has the very driver that the shipped tables were tuned on.
            "driver": then.driver != now.driver and not is_shipped,
            "compiler": then.compiler != now.compiler and not is_shipped,
        }
        if changed := " and ".join(name for name, differs in changes.items() if differs):
            whose = "gemmtune's shipped" if is_shipped else "Your gemmtune"
            self._warn_once(whose, f"{whose} table was tuned with another {changed}. It still works; tune again.")

    def note_call(self, table: Table, key: Key, device: Device) -> None:
        """A table may hold only some of a model's shapes. So a missing one counts when the model comes round to it
        again, at another M, and a shape that the table has in another form counts at once.
        """
        if Table in self._settled:
            return
        if table.entries_for(key, device) or key in self._missed or any(_differences(table, key, device)):
            self.if_unmatched(table, [(key, device)])
        self._missed.add(key)

    def if_unmatched(self, table: Table, calls: Sequence[tuple[Key, Device]]) -> None:
        if len(table) and not any(table.entries_for(*call) for call in calls):
            (key, _), other = calls[0], next(iter(table)).key
            absent = f"has {other.n}x{other.k} but not {key.n}x{key.k}"
            cause = next((each for call in calls for each in _differences(table, *call)), absent)
            self._warn_once(Table, f"Your gemmtune table matches no call so far: it {cause}. Tune what is called.")
        self._settled.add(Table)

    def _warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._settled:
            self._settled.add(topic)
            warnings.warn(message, stacklevel=1)


def _differences(table: Table, key: Key, device: Device) -> Iterator[str]:
    for entry in (entry for entry in table if (entry.key.n, entry.key.k) == (key.n, key.k)):
        if entry.key == key:
            yield f"has {key.n}x{key.k} for {entry.device.name}, called on {device.name}"
        else:
            yield f"has {key.n}x{key.k} as {_peculiar(entry.key, key)}, called as {_peculiar(key, entry.key)}"


def _peculiar(key: Key, other: Key) -> str:
    if key.op != other.op:
        return key.op
    values = ((name, getattr(key, name, None)) for name in key.fields | other.fields)
    differing = ((name, value) for name, value in values if value != getattr(other, name, None))
    return " ".join(("" if name == "dtype" else f"{name}=") + str(value) for name, value in differing)
