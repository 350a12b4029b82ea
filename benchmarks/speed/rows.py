"""What is measured, against which rivals, and the target of each row."""

from dataclasses import dataclass

import rivals
import torch

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SIZES = ["1e3", "1e4", "1e5", "1e6", "1e7"]

NORMS = (rivals.norm_alone, rivals.cupy_reduction)
REPAIRS = (rivals.nan_to_num, rivals.compiled, rivals.cupy_repair)
CLIPS = (rivals.torch_clip, rivals.torch_clip_loop)
USUAL_RIVALS = {
    "scan": NORMS,
    "scan-numpy": NORMS,
    "scan-detail": (rivals.torch_detail,),
    "summary": (rivals.torch_detail,),
    "sanitize": (*REPAIRS, rivals.amp_check),
    "clip": CLIPS,  # under its limit
    "clip-hard": CLIPS,  # to half the norm
    "growth": (),  # one scan against ten scans of a tenth each
}


@dataclass(frozen=True)
class Row:
    call: str
    workload: str
    dtype: torch.dtype = F32
    variant: str = ""
    read_share: float | None = None  # target: the share of the read limit
    speedup: float = 1.0  # target: times as fast as the fastest rival
    against: tuple = ()  # the rivals, where not the call's usual ones

    @property
    def name(self):
        return f"{self.call} {self.workload} {str(self.dtype).removeprefix('torch.')} {self.variant}".strip()

    @property
    def rivals(self):
        return self.against or USUAL_RIVALS[self.call]


def targets(cuda):
    """The headline rows, the most telling first."""
    large = [(workload, dtype) for dtype in (F32, BF16, F16) for workload in ("gpt2", "1e8")]
    share = {F32: 0.92, BF16: 0.92, F16: 0.9} if cuda else dict.fromkeys((F32, BF16, F16), 0.9)
    return [
        *(Row("scan", workload, dtype, read_share=share[dtype]) for workload, dtype in large),
        *(Row("scan", "1e9", dtype, read_share=share[dtype]) for dtype in (F32, BF16) if cuda),
        *(Row("clip", workload, speedup=2.5) for workload in ("gpt2", "resnet50", "lora")),
        Row("clip", "gpt2", BF16, speedup=2.5),
        Row("clip", "tiny", speedup=10 if cuda else 2.5),
        Row("sanitize", "tiny", speedup=10 if cuda else 15),
        *(Row("sanitize", work, dtype, speedup=2.5 if cuda or dtype == F32 else 3) for work, dtype in large),
        Row("sanitize", "1e3", speedup=1 if cuda else 2, against=(rivals.one_liner,)),
        *(Row("sanitize", workload) for workload in ("resnet50", "lora", *SIZES[1:])),
    ]


def wide(cuda):
    """Formats, layouts, dirty data and other models. On CUDA the only target is to be no slower."""

    def row(*what, read_share=None, speedup=1.0, against=()):
        return (
            Row(*what, against=against)
            if cuda
            else Row(*what, read_share=read_share, speedup=speedup, against=against)
        )

    widened = (rivals.widened_norm,)
    models = ("vit", "llama", "mobilenet", "mlp", "ragged")
    return [
        row("scan", "images", F32, "channels-last", read_share=0.8),
        row("scan", "matrix", F32, "transposed", read_share=0.8),
        row("scan", "1e8", F32, "zeros", read_share=0.8),
        row("scan", "1e8", F32, "unaligned"),
        row("scan", "1e8", F32, "every-other"),
        row("scan", "1e8", F32, "short-rows"),
        row("scan", "1e8", F32, "near-1e-25", read_share=0.4, against=widened),
        *([] if cuda else [row("scan-numpy", "1e8", read_share=0.8)]),
        *(row("scan", "1e8", dtype, read_share=0.8) for dtype in (torch.float64, torch.complex64)),
        row("scan", "1e8", torch.complex128, read_share=0.8),
        row("scan", "1e8", torch.float8_e4m3fn, read_share=0.8, against=widened),
        row("scan", "1e8", torch.float8_e5m2, read_share=0.8, against=widened),
        *(row("scan-detail", "gpt2", dtype, read_share=0.5) for dtype in (F32, BF16)),
        *(
            row("sanitize", "1e8", dtype, variant, speedup=1.2, against=REPAIRS)
            for variant in ("some-nan", "all-nan")
            for dtype in (F32, BF16)
        ),
        row("sanitize", "matrix", F32, "columns", speedup=2),
        row("sanitize", "matrix", F32, "columns some-nan", against=REPAIRS),
        row("sanitize", "1e8", F32, "all-inf", against=REPAIRS),
        *(row("sanitize", "1e5", F32, bad, against=REPAIRS) for bad in ("some-nan", "all-nan", "all-inf")),
        *(row("clip-hard", "1e8", F32, variant) for variant in ("every-other", "short-rows")),
        row("clip-hard", "matrix", F32, "columns"),
        *(row("clip-hard", "gpt2", dtype, speedup=1.3) for dtype in (F32, BF16)),
        *(row("clip-hard", workload, speedup=1.3) for workload in ("resnet50", "tiny", "mlp")),
        *(row(call, workload) for workload in models for call in ("scan", "sanitize", "clip")),
        *(row("summary", workload, speedup=5) for workload in ("gpt2", "mobilenet", "tiny")),
        *(row("scan", workload) for workload in ("tiny", *SIZES)),
        # Ten times the values, or the tensors, in at most eleven times the time.
        *(Row("growth", workload, speedup=10 / 11) for workload in ("1e8", "tiny*10")),
    ]
