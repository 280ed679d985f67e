"""How a run searches."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gemmtune.kernels.core.errors import InputError

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from optuna.storages import BaseStorage

SAMPLERS = ("ranker", "tpe", "random")


@dataclass(frozen=True)
class Strategy:
    sampler: "str | BaseSampler" = "ranker"
    trials: int | Literal["auto"] | None = "auto"  # valid measurements for each M; None measures every candidate
    family: str | None = None
    seed: int = 0
    storage: "str | BaseStorage | None" = None  # Optuna's, for the studies; by default they stay in memory
    order: str | None = None  # of summation, which every config of a batch-invariant key must have

    @staticmethod
    def budget(trials: int | None, exhaustive: bool = False) -> int | Literal["auto"] | None:
        """`trials`, from the options of those names."""
        return None if exhaustive else "auto" if trials is None else trials

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS and not _is_optuna_sampler(self.sampler):
            choices = f"{', '.join(SAMPLERS)}, or in Python an instance of an Optuna sampler"
            raise InputError(f"there is no sampler {self.sampler!r}; choose from {choices}")
        if isinstance(self.trials, int) and self.trials < 1:
            raise InputError(f"trials must be at least 1, not {self.trials}")
        if self.storage is not None:
            object.__setattr__(self, "storage", _opened(self.storage))


def _is_optuna_sampler(sampler: object) -> bool:
    from optuna.samplers import BaseSampler

    return isinstance(sampler, BaseSampler)


def _opened(storage: "str | BaseStorage") -> "BaseStorage":
    """Once for all studies, and before any work starts."""
    from optuna.storages import BaseStorage, get_storage
    from sqlalchemy.exc import SQLAlchemyError

    wanted = "an Optuna storage, or a URL such as sqlite:///studies.db"
    if not isinstance(storage, str | BaseStorage):
        raise InputError(f"the storage must be {wanted}, not {storage!r}")
    try:
        return get_storage(storage)
    except (SQLAlchemyError, ImportError, RuntimeError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"cannot open the storage, which must be {wanted}: {cause}") from None
