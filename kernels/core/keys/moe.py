"""What identifies one of the two GEMMs of `fused_moe`. Its M is the tokens."""

import functools
from dataclasses import dataclass, field, replace

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import routing
from gemmtune.kernels.core.keys.dense import TILE_N, check_activations
from gemmtune.kernels.core.keys.grouped import GroupedKey

MAX_TOP_K, MAX_ROUTER_EXPERTS = 32, 4096
ACTIVATIONS = ("silu", "swigluoai")  # that an epilogue can apply
UNFUSED = "none"


def can_fuse(n: int, is_packed: bool, interleaved: bool) -> bool:
    """Whether a warp can get the gate and up of the same columns: as neighbours, or from two whole tiles."""
    return is_packed and n % (2 if interleaved else 2 * TILE_N) == 0


@dataclass(frozen=True)
class MoeKey(GroupedKey):
    """N and K are those of an expert's weights: 2I and the hidden size on the way up, the hidden size and I down."""

    op = operation = "moe"
    top_k: int = 1
    projection: str = "up"
    activation: str = "silu"
    activations: str = field(default="", kw_only=True)  # "fp8" if each row is first quantised
    interleaved: bool = field(default=False, kw_only=True)  # Gate and up alternate, in place of gate first.
    all_experts: int = field(default=0, kw_only=True)  # that the router picks from, if other ranks hold some
    routing: str = field(default="", kw_only=True)  # a recorded routing.Profile to tune under; no call has one

    def __post_init__(self) -> None:
        if self.groups:
            raise InputError("a layer's experts all have one shape; tune a list of groups with --op grouped")
        recorded = routing.Profile.parse(self.routing).experts if self.routing else self.experts
        if self.experts not in (1, recorded):
            raise InputError(f"the routing was recorded for {recorded} experts on a rank, not {self.experts}")
        self._settle(experts=recorded)
        super().__post_init__()
        check_activations(self.activations, self.format or "16-bit", self.dense().format if self.format else None)
        if not 1 <= self.top_k <= MAX_TOP_K:
            raise InputError(f"top_k must be from 1 to {MAX_TOP_K}, not {self.top_k}")
        if self.projection not in ("up", "down"):
            raise InputError(f"projection must be up or down, not {self.projection!r}")
        if self.activation not in (*ACTIVATIONS, UNFUSED):
            raise InputError(f"activation must be {', '.join(ACTIVATIONS)} or {UNFUSED}, not {self.activation!r}")
        if self.all_experts > MAX_ROUTER_EXPERTS:
            raise InputError(f"all_experts may be at most {MAX_ROUTER_EXPERTS}, not {self.all_experts}")
        if self.all_experts <= self.experts:
            self._settle(all_experts=0)
        is_gated = self.projection == "up" and self.activation != UNFUSED
        if not (is_gated and can_fuse(self.n, self.format is not None, self.interleaved)):
            self._settle(activation=UNFUSED, interleaved=False)

    @property
    def as_called(self) -> "MoeKey":
        return replace(self, routing="") if self.routing else self

    @property
    def router_experts(self) -> int:
        return max(self.experts, self.all_experts, self.top_k)

    @property
    def out_features(self) -> int:
        return self.n if self.activation == UNFUSED else self.n // 2

    @property
    def buckets(self) -> tuple[int, ...]:
        return M_BUCKETS

    @property
    def picks(self) -> list[list[int]]:
        """The tuner's `topk_ids`, which repeat for more tokens. An id of -1 is another rank's expert."""
        return routing.local_picks(self.experts, self.router_experts, self.top_k, self.routing)

    def row_counts(self, m: int) -> tuple[int, ...]:
        return _row_counts(self, m)

    def rows(self, m: int) -> int:
        return sum(self.row_counts(m))


@functools.lru_cache(maxsize=4096)
def _row_counts(key: MoeKey, m: int) -> tuple[int, ...]:
    return routing.counts(key.picks, m, key.experts)
