"""An output layer whose logits go into a cross-entropy, wherever that is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.compiler import is_compiling

from opbench_models.patterns.base import Function, Pattern, are_alike
from opbench_models.patterns.logits import defer_logits

if TYPE_CHECKING:
    from opbench_models.guard import Guard

_IGNORE_INDEX = -100


@frozen
class LinearLoss(Pattern):
    """torch's linear layer without a bias, followed by `cross_entropy`. Its option is the reduction."""

    op: ClassVar[str] = "linear_cross_entropy"

    @staticmethod
    def labels(target: Any = None, *others: Any, **options: Any) -> tuple[Tensor, str] | None:
        """The target and the reduction among a `cross_entropy`'s arguments, unless it is of another kind."""
        reduction, ignored = options.pop("reduction", "mean"), options.pop("ignore_index", _IGNORE_INDEX)
        is_plain = not (others or options.pop("label_smoothing", 0)) and all(each is None for each in options.values())
        return (target, reduction) if is_plain and ignored == _IGNORE_INDEX and torch.is_tensor(target) else None

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        x, weight, target, reduction = values
        if not are_alike(x, weight) or x.ndim != 2:
            return None
        if (target.dtype, target.shape, target.device) != (torch.int64, x.shape[:1], x.device):
            return None
        return {"rows": len(x), "hidden": weight.shape[1], "vocab": len(weight), "reduction": reduction}

    def inputs(self, x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> dict[str, Any]:
        return {"x": x, "weight": weight, "target": target, "ignore_index": _IGNORE_INDEX, "reduction": reduction}

    def own_code(self, module: nn.Module) -> None:
        if not is_output_layer(module):
            raise ValueError("it is not torch's linear layer without a bias")

    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        def loss(x: Tensor, weight: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
            labels = self.labels(*args, **kwargs)
            tensors, options = ((x, weight, labels[0]), labels[1:]) if labels else ((), ())
            with torch.autocast(x.device.type, enabled=False):
                kernel = guard.kernel_for(None, tensors, options)
                return kernel(**self.inputs(x, weight, *labels)) if kernel and labels else None

        def swapped_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                if len(args) == 1 and module.bias is None and guard.may_fit(module, args[0], module.weight):
                    return defer_logits(args[0], module.weight, loss)
                guard.kernel_for(module, ())
            return forward(module, *args, **kwargs)

        return swapped_forward


def is_output_layer(module: nn.Module) -> bool:
    """Whether a module is known to be just a product with its weight."""
    return type(module).forward is nn.Linear.forward and module.bias is None
