"""One place in memory for the inputs of all the backends that are timed together.

Where a tensor lies moves a memory-bound kernel's time by a few percent, which would pass for a difference between them.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from opbench.worker import tensors


class Stage:
    def __init__(self) -> None:
        self.memory: tensors.Memory = {}
        self.gradients: dict[Hashable, torch.Tensor] = {}
        self.shelf: tensors.Memory | None = None
        """Where the values that are now in `memory` go when another backend's turn comes."""


class Part:
    """A backend's own values of the inputs. They wait on its shelf, and are on the stage from `enter` to a rival's."""

    def __init__(self, stage: Stage, inputs: Mapping[str, Any]) -> None:
        self._stage = stage
        self._shelf = tensors.copy_memory(inputs)
        stage.memory = stage.memory or tensors.copy_memory(inputs)

    def enter(self) -> None:
        stage = self._stage
        if stage.shelf is self._shelf:
            return
        for key, block in stage.memory.items():
            if block.untyped_storage().nbytes() < block.nbytes:  # The last backend freed its argument.
                block.untyped_storage().resize_(block.nbytes)
            if stage.shelf:
                stage.shelf[key].copy_(block)
            block.copy_(self._shelf[key])
        stage.shelf = self._shelf

    def arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Views of the stage. Through `data`, autograd does not take a rival's writes for changes to them."""
        memory = {key: block.data for key, block in self._stage.memory.items()}
        views: dict[str, Any] = tensors.copy_tensors(dict(inputs), memory=memory)
        return views

    def incoming(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        """An output's gradient, on the stage. It needs no shelf, since every call gets it afresh."""
        key = (name, gradient.shape, gradient.stride(), gradient.dtype, gradient.device)
        return self._stage.gradients.setdefault(key, gradient).data.copy_(gradient)
