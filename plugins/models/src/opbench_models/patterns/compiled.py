"""`torch.compile` of a model, or of a block that it repeats, as a rival of single kernels."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_flatten

from opbench_models.patterns.base import Function, autocast_of
from opbench_models.patterns.settings import GLOBAL_HOOKS, hook_tables, is_replaced

BACKEND = "torch-compile"


def signature(module: nn.Module, args: Any, kwargs: Any) -> str | None:
    """Equal for calls that run the same compiled code; `None` for one with a cache or another object."""
    leaves, parts = tree_flatten((args, dict(sorted(kwargs.items()))))[0], [sorted(kwargs), len(args)]
    for leaf in leaves:
        if type(leaf) in (torch.Tensor, nn.Parameter):
            parts.append(
                [leaf.shape, leaf.stride(), leaf.dtype, leaf.device.type, leaf.requires_grad, autocast_of(leaf)]
            )
        elif leaf is None or isinstance(leaf, int | float | str):
            parts.append([leaf])
        else:
            return None
    return hashlib.sha256(repr([parts, module.training, torch.is_grad_enabled()]).encode()).hexdigest()[:16]


@contextlib.contextmanager
def signatures_of(module: nn.Module) -> Iterator[set[Any]]:
    """Collects the signatures of a module's calls, with `None` for any that may not be compiled.

    Compiled code hides from autograd how its outputs depend on each other, so only one of them may need a gradient.
    """
    seen: set[Any] = set()

    def note_output(_: nn.Module, _args: Any, output: Any) -> None:
        if len({id(tensor) for _, tensor in tensors_within(output) if tensor.requires_grad}) > 1:
            seen.add(None)

    before = module.register_forward_pre_hook(lambda *call: seen.add(signature(*call)), with_kwargs=True)
    with before, module.register_forward_hook(note_output):
        yield seen


@contextlib.contextmanager
def repeated_blocks(model: nn.Module) -> Iterator[dict[str, dict[str, set[str]]]]:
    """Watches a step, and then holds the signatures of the outermost blocks that can compile, by class and path."""
    blocks: dict[str, dict[str, set[str]]] = defaultdict(dict)
    seen: dict[str, set[Any]] = {}
    modules = dict(model.named_modules())
    kinds = [type(module) for module in modules.values()]
    with contextlib.ExitStack() as hooks:
        for path, module in modules.items():
            is_block = module._modules and type(module) is not nn.Sequential and not is_replaced(module)
            if is_block and kinds.count(type(module)) > 1:
                seen[path] = hooks.enter_context(signatures_of(module))
        yield blocks
    usable = {path for path, signatures in seen.items() if signatures and None not in signatures}
    for path in usable:
        # A stage that only holds repeated blocks would compile each of them again.
        inner = [type(modules[other]) for other in usable if other.startswith(f"{path}.")]
        if any(inner.count(kind) > 2 and _is_deep(kind, modules, usable) for kind in inner):
            seen[path].add(None)
    usable = {path for path in usable if None not in seen[path]}
    for path in sorted(usable):
        if not any(path.startswith(f"{other}.") for other in usable):
            blocks[type(modules[path]).__name__][path] = seen[path]


def _is_deep(kind: type, modules: Mapping[str, nn.Module], usable: Collection[str]) -> bool:
    own = next(path for path in usable if type(modules[path]) is kind)
    return any(other.startswith(f"{own}.") for other in usable)


def compiled_forward(forward: Function, signatures: Collection[str], count: Callable[[bool], object]) -> Function:
    """A forward method that runs compiled for the calls that were proven, and else does what `forward` does.

    Compiled code would skip a global hook, and give no gradient to a tensor that a part's hook has kept.
    """
    hooks = WeakKeyDictionary[nn.Module, list[Any]]()

    def is_hooked(module: nn.Module) -> bool:
        if module not in hooks:
            parts = (part for part in module.modules() if part is not module)
            hooks[module] = [*GLOBAL_HOOKS, *(table for part in parts for table in hook_tables(part))]
        return any(hooks[module])

    def swapped_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            count(is_proven := signature(module, args, kwargs) in signatures and not is_hooked(module))
            if is_proven:
                return _compiled(type(module).forward)(module, *args, **kwargs)
        return forward(module, *args, **kwargs)

    return swapped_forward


@functools.cache
def _compiled(forward: Function) -> Function:
    """The module is an argument, so all layers share one compilation. Dropout draws what it does in eager code."""
    compiled = torch.compile(forward, dynamic=False, options={"fallback_random": True})
    # By default torch would pass over the hooks of a part that is added later.
    minding_hooks: Function = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)(compiled)
    return minding_hooks
