"""Every pattern with the op's `torch` backend put in, against the model's own code. No race or clock is involved."""

import contextlib
import copy
import functools
import math
import time
import types
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional

import opbench
from opbench.sdk import registry
from opbench_models.applying import Applied
from opbench_models.choices import Kernel
from opbench_models.compiling import compiled_trials
from opbench_models.outcome import Original
from opbench_models.patterns import compiled
from opbench_models.patterns.compiled import compiled_forward, repeated_blocks, signature
from opbench_models.patterns.logits import defer_logits
from opbench_models.patterns.settings import unchanged_from
from opbench_models.state import kept
from support.models import WIDTH, WORDS, Feed, Speller, training_step

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": WORDS, "head_dim": 8, "intermediate_size": 40}


def everything_swapped(model, step):
    with opbench.capture() as captured:
        step()
    kernels = []
    for region in captured.regions:
        if seen := region.site:
            job = opbench.Job(
                op=region.case.op,
                case=region.case.case,
                mode="fwd_bwd" if seen.differentiated else "fwd",
                backend="torch",
                device="cpu",
                device_ids=("cpu",),
                platform="cpu",
                settings=opbench.Settings(strides=region.strides or None),
            )
            kernels.append(
                Kernel(job=job, code=None, sites=(seen.site,), training=seen.training, autocast=seen.autocast)
            )
    return Applied(model, kernels, CPU)


def compared(model, step, applied):
    with kept(model, CPU) as rewind:
        original = Original(model, step, rewind)
        assert original.is_telling
        with applied.for_a_turn():
            outcome = original.outcome()
        return original.compare(outcome)


def padded_step(model):
    ids, mask = torch.randint(WORDS, (2, 9)), torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    return lambda: model(ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss.backward()


@pytest.mark.parametrize(
    ("name", "config", "ops"),
    [
        ("llama", SIZES, {"rms_norm", "rope", "swiglu", "flash_attention"}),
        ("qwen3_moe", SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, {"moe"}),
        ("gpt2", {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": WORDS}, {"layer_norm", "gelu", "matmul"}),
    ],
)
def test_a_library_model_gives_the_same_with_all_its_ops_swapped(name, config, ops):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **config)).eval()
    applied = everything_swapped(model, step := padded_step(model))
    check = compared(model, step, applied)
    assert check.passed, check.reason
    assert {op for op, calls in applied.swapped_calls.items() if calls} >= {*ops, "linear_cross_entropy"}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.001), (torch.bfloat16, 0.1)])
def test_the_whole_step_comparison_passes_rounding_and_fails_a_wrong_gradient(dtype, error, monkeypatch):
    torch.manual_seed(0)
    model = Speller().to(dtype)
    step = training_step(model, torch.randint(WORDS, (2, 12)))
    assert compared(model, step, everything_swapped(model, step)).passed

    def wrong(x, weight, eps):
        return functional.rms_norm(x, weight.shape, weight + error * (weight - weight.detach()), eps)

    known = registry().supplied_implementations["rms_norm"]
    backend = opbench.Implementation(op="rms_norm", backend="torch", build=lambda _: wrong)
    monkeypatch.setitem(known, ("torch", None), known["torch", None]._replace(item=backend))
    assert compared(model, step, everything_swapped(model, step)).output == "the gradient of norm.gain"


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def changed_in_place(logits, target):
    flat = logits.view(-1, WORDS)
    logits.mul_(2)
    return functional.cross_entropy(flat, target.flatten())


def copied_and_then_changed(logits, target):
    shifted = logits[:, 1:].contiguous()
    logits.mul_(2)
    return functional.cross_entropy(shifted.flatten(0, 1), target[:, 1:].flatten())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("use", "is_fused"),
    [
        (
            lambda y, t: functional.cross_entropy(
                y[..., 1:, :].float().contiguous().view(-1, WORDS), t[:, 1:].flatten()
            ),
            1,
        ),
        (lambda y, t: functional.cross_entropy(y[..., :5].flatten(0, 1), t.flatten() % 5), 0),
        (lambda y, t: functional.cross_entropy(y.tanh().flatten(0, 1), t.flatten()), 0),
        (lambda y, t: Doubled.apply(y).square().mean(), 0),
        (changed_in_place, 0),
        (copied_and_then_changed, 0),
    ],
)
def test_deferred_logits_behave_as_real_ones_however_they_are_used(use, is_fused, autocast):
    torch.manual_seed(0)
    x, weight, target = torch.randn(2, 4, 8), torch.randn(WORDS, 8), torch.randint(WORDS, (2, 4))
    fused, results = [], []

    def loss(rows, weight, target, /, **_):
        fused.append(rows)
        return functional.cross_entropy(functional.linear(rows, weight).float(), target)

    for layer in (functional.linear, lambda x, weight: defer_logits(x, weight, loss)):
        leaves = [each.clone().requires_grad_() for each in (x, weight)]
        with torch.autocast("cpu") if autocast else contextlib.nullcontext():
            logits = layer(*leaves)
            (value := use(logits, target)).backward()
        leaves[1].data.zero_()  # As an optimizer would, before the logits are read for a metric.
        results.append([value, *(leaf.grad for leaf in leaves), logits.detach()])
    torch.testing.assert_close(*results)
    assert len(fused) == is_fused


def test_deferred_logits_raise_where_a_gradient_would_be_wrong():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(WORDS, 8)
    logits = defer_logits(x, weight, lambda rows, *_, **__: rows.sum())
    functional.cross_entropy(logits, torch.arange(4))
    with pytest.raises(opbench.Unsupported, match="the loss was fused"):
        logits.register_hook(torch.neg)
    logits.mul_(2)
    with pytest.raises(opbench.Unsupported, match="changed in place"):
        Doubled.apply(logits).sum().backward()


def llama(**config):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | config))


@pytest.fixture(scope="module")
def swapped_llama():
    model, ids = llama(), torch.randint(WORDS, (2, 9))
    return model, ids, everything_swapped(model, lambda: model(ids, labels=ids).loss.backward()).install()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: -output),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: model.model.layers[0].mlp.act_fn.eval(),
        lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
        lambda model: setattr(model.model.layers[0].mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(40))),
        lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.ones(WORDS))),
    ],
)
def test_a_module_that_is_changed_after_the_swap_runs_its_own_code(swapped_llama, change):
    model, ids, applied = swapped_llama
    own, swapped, before = llama(), copy.deepcopy(model), sum(applied.original_calls.values())
    change(own)
    change(swapped)
    torch.testing.assert_close(swapped(ids, labels=ids).logits, own(ids).logits)
    assert sum(applied.original_calls.values()) == before + 1


def test_a_value_that_a_module_reads_from_its_configuration_is_watched():
    class Norm(torch.nn.Module):
        def forward(self, x):
            return x / (x.norm() + self.config.eps)

    norm = Norm()
    norm.config = types.SimpleNamespace(eps=1e-6, unread=0)
    is_unchanged = unchanged_from(norm)
    norm.config.unread = 1
    assert is_unchanged(copy.deepcopy(norm))
    norm.config.eps = 1.0
    assert not is_unchanged(norm)


def test_autocast_that_was_not_proven_gets_no_kernel_and_few_rows_are_not_deferred(swapped_llama):
    model, ids, applied = swapped_llama
    before = applied.swapped_calls
    with torch.autocast("cpu"):
        model(ids)
    assert type(model(ids[:, :1]).logits) is torch.Tensor  # Else each decoded token would copy the weight.
    assert applied.swapped_calls == before


def test_a_compiled_block_minds_a_hook_that_comes_later(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, real=torch.compile, **_: real(forward, backend="eager"))
    block, x = Feed(), torch.randn(2, WIDTH)
    forward = compiled_forward(Feed.forward, {signature(block, (x,), {})}, lambda _: None)
    forward(block, x)
    block.w1.register_forward_hook(lambda _, __, output: -output)
    torch.testing.assert_close(forward(block, x), block(x))


def test_a_cached_length_and_a_learning_rate_in_a_tensor_are_restored():
    model = llama(max_position_embeddings=4, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    untouched, ids = copy.deepcopy(model), torch.randint(WORDS, (2, 9))
    optimizer = torch.optim.SGD(model.parameters(), lr=(rate := torch.tensor(1.0)))
    with kept(model, CPU):
        model(ids)
        optimizer.step()
        rate /= 2
    assert torch.equal(model(ids).logits, untouched(ids).logits)
    assert (optimizer.param_groups[0]["lr"] is rate, rate) == (True, 1)


def test_blocks_that_take_a_cache_are_not_compiled_but_their_parts_are():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    for use_cache, expected in [(True, "LlamaMLP"), (False, "LlamaDecoderLayer")]:
        with repeated_blocks(model) as blocks:
            model(torch.randint(WORDS, (2, 9)), use_cache=use_cache)
        assert {name: len(paths) for name, paths in blocks.items()} == {expected: 2}


@pytest.mark.parametrize(
    ("seconds", "has_gradients", "does_whole_gain", "expected"),
    [
        (math.inf, False, True, ["LlamaForCausalLM"]),
        (math.inf, True, True, ["LlamaDecoderLayer"]),
        (math.inf, False, False, ["LlamaForCausalLM", "LlamaDecoderLayer"]),
        (40, False, True, ["LlamaDecoderLayer"]),
        (0, False, True, []),
    ],
)
def test_a_model_is_compiled_whole_if_there_is_time_and_no_gradient(seconds, has_gradients, does_whole_gain, expected):
    model, tried = llama(num_hidden_layers=16), []
    account = SimpleNamespace(busy_us=1, shares=[SimpleNamespace(module="model.layers.0.mlp", mode="fwd", time_us=1)])

    def best_of_each(rivals):
        tried.append(rivals[0][0].name)
        return rivals[0] * does_whole_gain

    step = functools.partial(model, torch.randint(WORDS, (2, 9)), use_cache=False)
    proof = SimpleNamespace(best_of_each=best_of_each, left_out=[])
    with torch.set_grad_enabled(has_gradients):
        compiled_trials(model, step, account, proof, time.monotonic() + seconds)
    assert tried == expected
    assert len(proof.left_out) == {math.inf: 0, 40: 1, 0: 2}[seconds]


@pytest.mark.parametrize("is_global", [False, True])
def test_compiled_code_is_passed_over_while_a_hook_could_see_its_inside(monkeypatch, is_global):
    monkeypatch.setattr(compiled, "_compiled", lambda _: lambda *_: "compiled")
    block, x, counted = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(1, 4), []
    forward = compiled_forward(type(block).forward, {signature(block, (x,), {})}, counted.append)
    assert forward(block, x) == "compiled"
    register = torch.nn.modules.module.register_module_forward_hook if is_global else block[0].register_forward_hook
    with register(lambda *_: x):
        assert forward(block, x) is x
    assert (forward(block, x), counted) == ("compiled", [True, False, True])


def test_a_gradient_that_the_model_does_not_give_and_a_wrong_cache_change_the_outcome():
    model, ids = llama(), torch.randint(WORDS, (2, 9))
    model.spare = torch.nn.Parameter(torch.ones(1))

    def spoil_cache(_, __, output):
        output.past_key_values.layers[0].keys = -output.past_key_values.layers[0].keys

    with kept(model, CPU) as rewind:
        original = Original(model, lambda: model(ids, labels=ids).loss.backward(), rewind)
        assert original.compare(original.outcome()).passed
        for module, hook, named in [
            (model.lm_head, lambda _, __, logits: logits + 0 * model.spare, "the gradient of spare"),
            (model.model, spoil_cache, "keys"),
        ]:
            with module.register_forward_hook(hook):
                assert named in original.compare(original.outcome()).reason
