from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Self

# Arrays (csrc/arrays). A `place` is an index into Batch.places.

FORMATS: tuple[str, ...]
_Repair = tuple[float | None, float | None, float | None]
_Describe = Callable[[Hashable, Any, bool, bool], Any]

class Batch:
    @property
    def names(self) -> Sequence[Hashable] | None: ...
    @property
    def places(self) -> list[str]: ...
    @property
    def touched(self) -> bool: ...
    @property
    def has_float64(self) -> bool: ...
    @property
    def float32_bytes(self) -> int: ...
    def __len__(self) -> int: ...
    def array(self, position: int, /) -> Any: ...
    def only(self, position: int, /) -> Self: ...
    def touch(self, position: int, /) -> None: ...
    def commit(self) -> None:
        """Tells torch of the writes that were made behind its back."""

    def formats(self, place: int, /) -> set[str]: ...
    def members(self, place: int, /) -> list[tuple[int, bool, bool]]:
        """Each position, whether a scan may repair it, and whether it is scaled in place."""

    def unrepaired(self) -> list[int]:
        """The positions whose repair a scan left, because they share memory."""

    def tangled(self) -> list[int]:
        """The positions that have some memory in common with a different view."""

    def fills(self, repair: _Repair, /) -> dict[str, tuple[int | None, int | None, int | None]]:
        """The bits of the replacements by format, checked against every entry."""

def collect(
    items: list[Any], names: Sequence[Hashable] | None, write: bool, describe: _Describe, /
) -> Batch: ...
def collect_gradients(
    parameters: Iterable[Any], names: Sequence[Hashable] | None, describe: _Describe, /
) -> Batch: ...
def can_inspect_tensors() -> bool: ...

# Ledgers (csrc/arrays/ledger.h). Position -1 is the total.

RECORD_BYTES: int
TIERS: dict[str, tuple[int, int]]

def figure(ledger: bytes, position: int, column: int, /) -> float: ...
def nonfinite(ledger: bytes, position: int, /) -> int: ...
def figure_rows(ledger: bytes, /) -> bytearray: ...
def bad_positions(ledger: bytes, /) -> list[int]: ...
def clip_factor(max_norm: float, unit: float, size: float, /) -> float:
    """What clips a norm of `unit` times `size`, whose product may overflow."""

def clipping(ledger: bytes, max_norm: float, order: float, /) -> tuple[float, float]: ...
def tally(ledger: bytes, weighted: Sequence[tuple[int, float]], unit: float, /) -> list[float]:
    """Numbers that an all-reduce can add up, of some positions by their weights, measured in `unit`."""

def ledger_of_tallies(tallies: Sequence[Sequence[float]], max_abs: Sequence[float], /) -> bytes:
    """An entry for each tally. The largest magnitudes are right only if they are given."""

def merge_ledgers(
    entries: int, ledgers: Sequence[bytes], records: Sequence[tuple[int, Sequence[float], float, bool]], /
) -> bytes: ...

# The CPU (csrc/cpu)

def cpu_scan(batch: Batch, place: int, detail: bool, repair: _Repair | None, /) -> bytes: ...
def cpu_scale(batch: Batch, place: int, factor: float, /) -> None: ...
def cpu_copy(targets: list[Tensor], sources: list[Tensor], /) -> bool:
    """Copies all, or returns False and copies none if a pair is not two like runs of bytes on the host."""

def cpu_levels() -> list[str]: ...
def cpu_level() -> str: ...
def set_cpu_level(name: str, /) -> None: ...

# CUDA (csrc/cuda/runtime). Addresses and the driver's handles are integers.

class CudaError(RuntimeError):
    """A call to NVRTC or to the driver failed. For lack of memory, torch.OutOfMemoryError is raised."""

class ContextLostError(RuntimeError):
    """A kernel has faulted, after which nothing runs on the device, torch's operations included."""

class WaitInCaptureError(RuntimeError):
    """A result was asked of a stream that is being captured. The capture is unharmed."""

class CudaKernel:
    """One instance of the templates in scan.cu and scale.cu. Its attributes are read-only."""

    source: str
    name: str
    format: str
    detail: bool
    scales: bool
    fewest_entries: int  # of a batch that it serves

class CudaLedger:
    """The results of a scan, as a backends.base.DeviceLedger. Its attributes are read-only."""

    entries: int
    device: Any  # the backends.cuda.device.Device
    address: int  # for later kernels on the scan's stream, while this object or its graph lives
    captured: bool
    def read(self) -> bytes: ...
    def read_total(self) -> bytes: ...
    def figures(self) -> Any: ...
    def clip_factor(self) -> Any:
        """A view, which holds the factor only while this object lives."""

_Admit = Callable[[CudaKernel], int]  # the function of a kernel that is not trusted, or 0 to decline the call

class CudaRuntime:
    def __init__(self, device: Any, threads: int, chunk_bytes: int, /) -> None: ...
    def connect(self, get_proc_address: int, index: int, /) -> None: ...
    @property
    def capability(self) -> int: ...
    @property
    def driver_version(self) -> int: ...
    def is_capturing(self) -> bool: ...
    def load(self, cubin: bytes, symbol: bytes, /) -> int: ...
    def trust(self, kernel: CudaKernel, function: int, /) -> None: ...
    def distrust_all(self) -> None: ...
    def scan(
        self, batch: Batch, place: int, detail: bool, repair: _Repair | None, admit: _Admit, /
    ) -> CudaLedger | None: ...
    def scan_for_clip(
        self, batch: Batch, max_norm: float, order: float, norm: int, norm_is_double: bool, admit: _Admit, /
    ) -> CudaLedger | None: ...
    def scale(
        self, batch: Batch, place: int, factor: float, device_factor: int, admit: _Admit, /
    ) -> bool: ...
    def scale_and_settle(
        self, batch: Batch, device_factor: int, buffers: SettleArgs, admit: _Admit, /
    ) -> bool: ...
    def launch(self, function: int, blocks: int, threads: int, argument: bytes, /) -> bool:
        """Returns whether a graph captured it."""

    def read(self, ledgers: Sequence[CudaLedger], ranges: Sequence[tuple[int, int]], /) -> list[bytes]:
        """Each ledger, then the bytes at each (address, size), with one wait for each stream."""

# The guard (csrc/guard, where each field is explained). A pointer is its address.

NO_LIMIT: float
AUTO_LIMIT: float
COLLAPSED_SCALE: float
MAX_OVERFLOWS: int
BUFFER_GROWTH: float
REPORT_SLOTS: int
EVIDENCE_SLOTS: int
ACTION_BYTES: int
SUMS_BYTES: int
BALLOT_SIZE: int
MOST_TERMS_IN_VOTE: int

class _Struct:
    size: int
    def __bytes__(self) -> bytes: ...
    @classmethod
    def from_bytes(cls, data: bytes, /) -> Self: ...

class Counts(_Struct):
    steps: int
    skipped: int
    clipped: int
    repaired: int
    overflows: int
    dropped: int
    rollbacks: int

class PastNorms(_Struct):
    count: int
    latest: list[float]
    peaks: list[float]
    highest: list[float]
    recent_spikes: float
    recurring_spikes: float
    last_spike: float

class GuardRecord(_Struct):
    policy: str
    max_norm: float
    skip_norm: float
    patience: int
    stops_are_final: bool
    counts: Counts
    bad_streak: int
    overflow_streak: int
    mend_streak: int
    has_harmless_nan_loss: bool
    norms: PastNorms
    bad_steps: list[int]
    stop: str | None

class Dropped(_Struct):
    passes: int
    overflows: int
    spike_share: float
    spike_norm: float
    costs_step: str | None

class Totals(_Struct):
    norm: float
    nonfinite: float
    grad_scale: float
    square_overflows: bool
    loss_scale: float
    overflow: bool
    terms: str
    loss: float
    bad_buffers: bool
    damage: bool
    given_up: bool
    dropped: Dropped
    def add_term(self, sum: float, mean: float, /) -> None: ...

class Verdict(_Struct):
    counts: Counts
    reason: str | None
    stop: str | None
    skipped: bool
    clipped: bool
    repaired: int
    dropped: int
    norm: float
    loss: float
    loss_scale: float
    max_norm: float
    skip_norm: float
    factor: float
    rise: float
    is_recurring: bool
    keeps_scale: bool
    lowers_scale: bool
    suspects_forward: bool
    is_news: bool
    @property
    def step(self) -> int: ...

class Consensus(_Struct):
    all_wait: bool
    failed: bool
    bad_buffers: bool
    hangs_on_terms: bool

class Report(_Struct):
    verdict: Verdict
    consensus: Consensus
    ticket: int
    evidence: int

class JudgeArgs(_Struct):
    stage: str
    record: int
    evidence_count: int
    reports: int
    evidence: int
    evidence_bytes: int
    buffer_kinds: int
    buffer_count: int
    pieces: int
    first_pieces: int
    piece_sums: int
    buffer_sums: int
    arrivals: int
    check_every: int
    factor: int
    found_inf: int
    divisor: int
    actions: int
    ticket: int
    gradients: int
    gradient_count: int
    has_float64: bool
    term_sums: int
    term_means: int
    term_count: int
    grad_scale: int
    loss_scale: int
    overflow: int
    backs_off: int
    ballot: int
    share_weights: int
    share_count: int
    ranks: int
    term_hashes: list[int]

class Piece(_Struct):
    live: int
    copy: int
    bytes: int
    action: int
    format: int

class SettleArgs(_Struct):
    pieces: int
    actions: int
    piece_count: int

def totals_of(gradients: bytes, has_float64: bool, grad_scale: float, /) -> Totals: ...
def judge(record: GuardRecord, totals: Totals, /) -> Verdict: ...
def any_turned_bad(kinds: bytes, found: bytes, kept: bytes | None, /) -> bool:
    """Of buffers, from their ledger and that of their copies. Without that, the copies count as finite."""

def judge_buffers(kinds: bytes, found: bytes, kept: bytes, verdict: Verdict, /) -> list[str]:
    """The action for each buffer. Sets the verdict's `is_news` if one is worth reporting."""

def judge_step(args: JudgeArgs, /) -> None: ...
def settle_buffers(args: SettleArgs, /) -> None: ...
def divisor_for(verdict: Verdict, grad_scale: float, /) -> float: ...
def are_plain_and_apart(gradients: Batch, /) -> bool: ...
def votes_of(totals: Totals, gradients: bytes, weights: Sequence[float], is_idle: bool, /) -> list[float]: ...
def late_votes_of(terms: Sequence[tuple[int, float]], /) -> list[float]:
    """Of a host, from the hash of each term's name and the mean of its finite values."""

def count_votes(totals: Totals, summed: Sequence[float], ranks: int, /) -> Consensus: ...
def holds(containers: list[Any], expected: list[Any], /) -> bool:
    """Whether these lists and dicts, end to end, hold exactly these objects."""

def shapes_of(tensors: list[Tensor], /) -> bytes:
    """Equal for two lists just if all their shapes are."""
