"""Imports FlashAttention-4 with its disk cache on. Without that, every worker would compile every kernel again."""

import importlib
import os
from typing import Any

from opbench.sdk import cache_dir


def import_cute() -> Any:
    """`flash_attn.cute`, which reads these variables as it is imported."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(cache_dir("flash4")))
    return importlib.import_module("flash_attn.cute")
