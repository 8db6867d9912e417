"""Tensors on disk: real inputs to replay, and results kept as evidence."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opbench.errors import BadInput, describe
from opbench.worker.tensors import copy_tensors, is_inexact
from opbench.worker.tolerance import Expected

_FOLDER = "tensors"


def replace_inputs(generated: dict[str, Any], path: str) -> dict[str, Any]:
    """The generated inputs, with those that the file names in their place."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise BadInput(f"{path} is not a file of tensors from torch.save: {describe(error)[:200]}") from None
    if not isinstance(stored, Mapping) or not stored:
        raise BadInput(f"{path} must hold a dict from argument names to tensors")
    inputs = dict(generated)
    for name, value in stored.items():
        if name not in generated:
            raise BadInput.unknown(f"argument in {path}", name, generated)
        if torch.is_tensor(like := generated[name]):
            if not torch.is_tensor(value) or value.shape != like.shape or is_inexact(value) != is_inexact(like):
                found = f"{value.dtype} {list(value.shape)}" if torch.is_tensor(value) else type(value).__name__
                raise BadInput(f"{name} in {path} is {found}, and this case needs {like.dtype} {list(like.shape)}")
            value = value.detach().to(like)
        inputs[name] = value
    return inputs


def save_results(folder: Path, produced: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Writes results and truths under the run folder, each file named by its hash, and says where."""
    truths = {name: each.values if isinstance(each, Expected) else each for name, each in expected.items()}
    return {"outputs": _save(folder, produced), "truths": _save(folder, truths)}


def _save(folder: Path, named: Mapping[str, Any]) -> dict[str, str]:
    buffer = io.BytesIO()
    torch.save(copy_tensors(dict(named), device="cpu"), buffer)
    digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
    (folder / _FOLDER).mkdir(exist_ok=True)
    (folder / _FOLDER / f"{digest}.pt").write_bytes(buffer.getbuffer())
    return {"path": f"{_FOLDER}/{digest}.pt", "sha256": digest}
