"""What a step computes, and whether a changed model computes the same within the original's own rounding."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opbench import BadInput, Check, Expected, check_close
from opbench.sdk import leaves, merge_checks, run_step

Outcome = dict[str, Tensor]
"""Samples of a step's tensors, by names that read well in a message."""

_MOST_VALUES = 2**18
_NOISY_RUNS = 2
_NOISE_UNITS = 12
"""The usual rule allows a quarter of a unit overall, so this allows three times the original's own noise."""
_REPEATED_WITHIN = 0.1
"""Far above what atomic additions change, and far below what another batch does."""
_INPUT, _GRADIENT = "the model's input ", "the gradient of "


class Original:
    """The outcome of a step with the model's own code, and how far rounding alone moves it.

    A whole model has no float64 twin. So the step is run again with one more rounding after each innermost module, in
    both passes, and the distance to those runs is the unit of error.
    """

    def __init__(self, model: nn.Module, step: Callable[[], object], rewind: Callable[[], None]) -> None:
        self._model, self._step, self._rewind = model, step, rewind
        self._truth = self.outcome()
        _require_repeated(self._truth, self.outcome())

    def outcome(self) -> Outcome:
        """Runs the step from the first state: its result, the model's first call, the gradients and the buffers."""
        found: Outcome = {}
        model = self._model

        def note_inputs(_: nn.Module, args: Any, kwargs: Any) -> None:
            found.update(_samples({"arguments": args, **kwargs}, _INPUT, look_inside=True))
            first_inputs.remove()

        def note_output(_: nn.Module, _args: Any, output: Any) -> None:
            found.update(_samples({"output": output}, "the model's ", look_inside=True))
            first_output.remove()

        def note_gradient(name: str, weight: Tensor) -> None:
            found.update(_samples({name: weight.grad}, _GRADIENT))

        self._rewind()
        with contextlib.ExitStack() as hooks:
            first_inputs = hooks.enter_context(model.register_forward_pre_hook(note_inputs, with_kwargs=True))
            first_output = hooks.enter_context(model.register_forward_hook(note_output))
            for name, weight in model.named_parameters():
                if weight.requires_grad and weight.is_leaf:  # A step may clear its gradients before it returns.
                    hooks.enter_context(
                        weight.register_post_accumulate_grad_hook(functools.partial(note_gradient, name))
                    )
            returned = run_step(self._step)
        return (
            found | _samples({"result": returned}, "the step's ") | _samples(dict(model.named_buffers()), "the buffer ")
        )

    @property
    def is_telling(self) -> bool:
        """Whether the step has any result that a wrong kernel would change."""
        results = (self._truth[name] for name in self._expected if not name.startswith((_INPUT, "the buffer ")))
        return any(bool((each.float() if each.itemsize == 1 else each).isfinite().any()) for each in results)

    def compare(self, other: Outcome) -> Check:
        """Holds the outcome of a changed model against this one, by the usual rule."""
        if lacking := [name for name in self._expected if name not in other]:
            return Check(passed=False, output=lacking[0], reason=f"{lacking[0]} is missing")
        # An optimizer passes over a weight without a gradient, but decays one whose gradient is zero.
        if added := [name for name in other if name.startswith(_GRADIENT) and name not in self._truth]:
            return Check(passed=False, output=added[0], reason=f"{added[0]} exists, though the model gives none")
        return merge_checks(check_close(other[name], truth, name=name) for name, truth in self._expected.items())

    @functools.cached_property
    def _expected(self) -> dict[str, Expected]:
        noisy = []
        for seed in range(_NOISY_RUNS):
            with _rounding_again(self._model, seed):
                noisy.append(self.outcome())
        expected = {}
        for name, truth in self._truth.items():
            others = [run[name] for run in noisy if name in run and run[name].shape == truth.shape]
            if len(others) < len(noisy):
                continue
            if truth.is_floating_point():
                errors = [(other.double() - truth.double()).nan_to_num(0, 0, 0).abs() for other in others]
                unit = max(max(_NOISE_UNITS * float(each.square().mean().sqrt()), float(each.max())) for each in errors)
                expected[name] = Expected(truth, slack=truth.new_tensor(unit, dtype=torch.float64).expand(truth.shape))
            elif all(torch.equal(other, truth) for other in others):  # Else rounding decides it, as it may a token.
                expected[name] = Expected(truth)
        return expected


def _samples(tree: Mapping[str, Any], prefix: str, *, look_inside: bool = False) -> Outcome:
    """Evenly spread values of each tensor, so that several outcomes of a large model fit beside it."""
    found = {}
    for name, tensor in _tensors(tree, "", 3 * look_inside):
        if tensor.numel() and not tensor.is_nested:
            flat = tensor.detach().to_dense().flatten()
            stride = 1 if len(flat) <= _MOST_VALUES else len(flat) // _MOST_VALUES | 1  # Odd, to reach all columns.
            found[prefix + name] = flat[::stride].clone()
            if prefix == _INPUT:
                found[f"{prefix}{name}.shape"] = torch.tensor([tensor.ndim, *tensor.shape])
    return found


def _tensors(tree: Any, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """With a depth, those that objects hold too, as a cache of keys and values does."""
    for path, leaf in leaves(tree, name):
        if isinstance(leaf, Tensor):
            yield path, leaf
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _tensors(vars(leaf), path, depth - 1)


def _require_repeated(first: Outcome, second: Outcome) -> None:
    for name in sorted(first.keys() | second.keys(), key=lambda name: not name.startswith(_INPUT)):
        if name not in first or name not in second or not _is_near(first[name], second[name], name):
            raise BadInput(
                f"the step cannot be repeated: from the same weights and random state, {name} differed the second "
                "time; give it one fixed batch, and a new or reset cache each time"
            )


def _is_near(first: Tensor, second: Tensor, name: str) -> bool:
    if first.shape != second.shape:
        return False
    if not first.is_floating_point():
        return torch.equal(first, second) or not name.startswith(_INPUT)
    first, second = (each.double().nan_to_num(0, 0, 0) for each in (first, second))
    # A gradient that cancels is all noise.
    return name.startswith(_GRADIENT) or bool((first - second).norm() <= _REPEATED_WITHIN * first.norm())


class _RoundAgain(torch.autograd.Function):
    """Moves each value and its gradient by up to half a step of their dtype, without the global generators."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, generator: torch.Generator) -> Tensor:
        ctx.generator = generator
        return _moved(values, generator)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _moved(gradient, ctx.generator), None


def _moved(values: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.empty_like(values).uniform_(-0.5, 0.5, generator=generator)
    moved = torch.addcmul(values, values, noise, value=torch.finfo(values.dtype).eps)
    return moved.where(values.isfinite(), values)


@contextlib.contextmanager
def _rounding_again(model: nn.Module, seed: int) -> Iterator[None]:
    generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def round_again(_: nn.Module, _args: Any, output: Any) -> Any:
        is_rounded = type(output) is Tensor and output.is_floating_point() and output.itemsize > 1
        apply: Any = _RoundAgain.apply
        return apply(output, generator_on(output.device)) if is_rounded and not output.is_nested else None

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not module._modules or module._parameters:
                hooks.enter_context(module.register_forward_hook(round_again))
        yield
