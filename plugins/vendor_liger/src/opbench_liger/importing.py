"""Imports Liger's kernels without peft."""

import importlib
import importlib.util
import sys
from typing import Any


def import_ops() -> Any:
    """`liger_kernel.ops`. Liger imports peft only to learn that it is there, which takes ten seconds."""
    if "peft" not in sys.modules and importlib.util.find_spec("peft"):
        sys.modules["peft"] = None  # type: ignore[assignment]
        try:
            vars(importlib.import_module("liger_kernel.utils"))["PEFT_AVAILABLE"] = True
        finally:
            del sys.modules["peft"]
    return importlib.import_module("liger_kernel.ops")
