"""The file that `optimize` writes and `apply` reads."""

from pathlib import Path
from typing import Any

import torch
from attrs import field, frozen
from torch import nn

from opbench import Job
from opbench.sdk import ModelStep, OutputKind, Swap, read_record, to_json
from opbench_models.patterns.compiled import BACKEND
from opbench_models.sites import Site

CHOICES = OutputKind("a file of choices", r'\{\n  "format": \d+,\n  "chosen_for"')
_FORMAT = 1


@frozen(kw_only=True)
class Kernel:
    """A backend that was verified for one case and pass, and the sites that it serves.

    Args:
        job: What was measured: the op, the case, the pass, the backend and the layout.
        code: The hash of the code that was measured.
        sites: The sites, which all have one pattern.
        training: Their modules' mode.
        autocast: The dtype of the autocast that the kernel was proven under, if any.
        sizes: The least and the greatest value of each parameter that may differ from the case's.
        limits: The hazards that the backend did not withstand, and that calls are therefore guarded against.
    """

    job: Job
    code: str | None
    sites: tuple[Site, ...]
    training: bool
    autocast: str | None = None
    sizes: dict[str, tuple[int, int]] = field(factory=dict)
    limits: tuple[str, ...] = ()

    @property
    def swap(self) -> Swap:
        job, modules = self.job, tuple(site.module for site in self.sites)
        return Swap(op=job.op, backend=job.backend, case=job.case, mode=job.mode, modules=modules)


@frozen(kw_only=True)
class CompiledBlocks:
    """The modules of one class that run under `torch.compile`, each with the signatures of its proven calls.

    The model itself may be the one module.
    """

    name: str
    signatures: dict[str, tuple[str, ...]]
    differentiated: bool

    @property
    def swap(self) -> Swap:
        mode: Any = "fwd_bwd" if self.differentiated else "fwd"
        return Swap(op=self.name, backend=BACKEND, case={}, mode=mode, modules=tuple(self.signatures))


Choice = Kernel | CompiledBlocks


@frozen(kw_only=True)
class Target:
    """What choices hold for: a model's class and weights, a model of device, and a version of torch."""

    model: str
    device: str
    torch_version: str
    weights: dict[str, str]

    @classmethod
    def of(cls, model: nn.Module, device: str) -> "Target":
        """That of a model on a device with this name."""
        weights = {name: f"{weight.dtype} {list(weight.shape)}" for name, weight in model.named_parameters()}
        return cls(model=type(model).__name__, device=device, torch_version=str(torch.__version__), weights=weights)

    def difference(self, other: "Target") -> str | None:
        """How another differs from this one, if it does."""
        if self.model != other.model:
            return f"for the model {self.model}, not for {other.model}"
        for name in (*self.weights, *other.weights):
            if (own := self.weights.get(name, "absent")) != (theirs := other.weights.get(name, "absent")):
                return f"for another {self.model} model, whose {name} is {own}; in this one it is {theirs}"
        if self.device != other.device:
            return f"for the device {self.device}, not for {other.device}"
        if self.torch_version != other.torch_version:
            return f"for torch {self.torch_version}, not for {other.torch_version}"
        return None


@frozen(kw_only=True)
class Choices:
    """All that was chosen for a model, with the step that proved it."""

    format: int = _FORMAT
    chosen_for: Target
    kernels: tuple[Kernel, ...] = ()
    compiled: tuple[CompiledBlocks, ...] = ()
    step: ModelStep

    @classmethod
    def read(cls, path: Path) -> "Choices":
        """The choices in a file."""
        return read_record(path, cls, newest_format=_FORMAT)

    def write(self, path: Path) -> None:
        """Writes them, unless the path holds anything but earlier choices."""
        CHOICES.write(path, to_json(self, indent=2) + "\n")
