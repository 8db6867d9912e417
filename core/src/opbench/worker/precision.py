"""torch's global switches, pinned so that one backend's choices never reach another or the truth."""

from typing import Any

import torch

from opbench.model.settings import Mode

TF32_EPS = 2.0**-10

PINNED: dict[str, Any] = {
    "tf32": "only for dtype=tf32",
    "reduced_precision_reduction": False,
    "cudnn_benchmark": False,
    "default_dtype": "fp32",
}
"""What `pin` sets, as `run.json` records it."""


def pin(dtype: str | None, mode: Mode) -> None:
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = dtype == "tf32"
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(mode != "fwd")
