"""A table as a C++17 header that includes nothing."""

import hashlib
import itertools
import re
from collections.abc import Collection, Sequence

from gemmtune.db.query import of_one_kind, only_answer
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.families.ck import instances as ck
from gemmtune.reports import cpp_text

DEFAULT_NAMESPACE = "gemmtune"
MAX_NAMESPACE = 200

# No leading or doubled underscore, since C++ reserves such names.
_IDENTIFIER = re.compile(r"(?!.*__)[A-Za-z][A-Za-z0-9_]*")
# The keywords up to C++20, names that the standard takes, and macros that nearly every build defines.
_TAKEN = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
    std posix main linux unix errno NULL
"""


def to_cpp(table: Table, namespace: str = DEFAULT_NAMESPACE) -> str:
    _check_namespace(namespace)
    table = Table(of_one_kind(list(table)))
    _check_one_kind("op", {entry.key.op for entry in table})
    _check_one_kind("device", {entry.device.name for entry in table})
    entries = [only_answer(list(group)) for _, group in itertools.groupby(sorted(table, key=_shape), _shape)]
    # Two tables in one namespace then fail to compile. With equal guards, the second would be skipped unseen.
    digest = hashlib.sha256(f"{namespace} {table_file.dumps(table)}".encode()).hexdigest()[:16].upper()
    values = {"entries": entries, "name_space": namespace, "digest": digest}
    return cpp_text.render("lookup.h.jinja", values | {"ck": ck.BY_NAME if _is_for_ck(entries) else None})


def _shape(entry: Entry) -> tuple[int, int]:
    return entry.key.n, entry.key.k


def _check_namespace(namespace: str) -> None:
    if len(namespace) > MAX_NAMESPACE:
        raise InputError(f"a namespace may have at most {MAX_NAMESPACE} characters")
    for part in namespace.split("::"):
        if not _IDENTIFIER.fullmatch(part) or part in _TAKEN.split():
            raise InputError(f"{namespace!r} cannot be a C++ namespace; use a name such as engine or engine::gemm")


def _check_one_kind(selector: str, values: Collection[str]) -> None:
    """The lookup takes only sizes, so its caller could not tell that an answer is for another kernel or GPU."""
    if len(values) > 1:
        raise InputError(
            f"a header serves one {selector}; select with --{selector} one of: {'; '.join(sorted(values))}"
        )


def _is_for_ck(entries: Sequence[Entry]) -> bool:
    """Whether the rows carry rtp-llm's ids."""
    if entries[0].key.op != CkKey.op:
        return False
    if unknown := {row.config.instance for entry in entries for row in entry.rows} - ck.BY_NAME.keys():
        raise InputError(f"{min(unknown)!r} is not one of rtp-llm's instances; tune again with `gemmtune ck`")
    return True
