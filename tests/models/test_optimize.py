"""One whole `optimize` of a user's model, and what `apply` and the report then do with it."""

import copy
import json
import os
import pickle
import random
import textwrap
from types import SimpleNamespace

import pytest
import torch

import opbench
from opbench_models import apply, optimize, race
from support import models
from support.models import WORDS, Speller, training_step


def state_of(model, optimizer):
    held = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]
    held += [value for values in optimizer.state.values() for value in values.values()]
    return [each.clone() for each in held], random.getstate()


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimized")
    (plugin := folder / "backends.py").write_text(textwrap.dedent(models.BACKENDS))
    torch.manual_seed(0)
    model, ids = Speller(delay=10), torch.randint(WORDS, (2, 12))
    step = training_step(model, ids, optimizer := torch.optim.Adam(model.parameters()))
    step()
    training_step(model, ids)()
    before = state_of(model, optimizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODEL_PROCESS", str(os.getpid()))
        backends = "assumes_rows,slow_to_launch,unhurried"
        choices = folder / "choices.json"
        result = optimize(model, step, choices, backend=backends, plugin=plugin, run_folder=folder / "run")
    return SimpleNamespace(**locals(), after=state_of(model, optimizer))


def test_only_a_backend_that_is_right_on_the_real_layout_and_quicker_by_the_clock_is_chosen(done):
    result = done.result
    assert [(swap.op, swap.backend, swap.mode, swap.modules) for swap in result.swaps] == [
        ("rms_norm", "unhurried", "fwd_bwd", ("norm",))
    ]
    reasons = {swap.backend: swap.reason for swap in result.left_out}
    assert "values are wrong" in reasons["assumes_rows"]
    assert "slower by the clock" in reasons["slow_to_launch"]
    assert result.after_ms < result.before_ms
    assert 0 < result.coverage <= 1
    assert result.account.host_bound


def test_the_model_its_optimizer_and_the_random_state_are_as_they_were(done):
    assert done.before[1] == done.after[1]
    assert all(torch.equal(*pair) for pair in zip(done.before[0], done.after[0], strict=True))
    assert not any("forward" in vars(module) or module._forward_hooks for module in done.model.modules())


def test_calls_within_what_was_verified_get_the_kernel_and_the_others_are_counted(done):
    model, keys = done.model, list(done.model.state_dict())
    with apply(model, done.choices) as applied:
        model(done.ids)
        model(torch.randint(WORDS, (2, 17)))
        assert (applied.swapped_calls, applied.original_calls) == ({"rms_norm": 2}, {"rms_norm": 0})
        model(torch.randint(WORDS, (2, 200)))
        model.norm(torch.randn(32, 24, requires_grad=True).T)
        model.norm(x=torch.randn(24, 32))
        with torch.no_grad():
            model(done.ids)
        assert (applied.swapped_calls, applied.original_calls) == ({"rms_norm": 2}, {"rms_norm": 4})
        assert list(model.state_dict()) == keys
        with pytest.raises(opbench.BadInput, match="replaced already"):
            apply(model, done.choices)
        with pytest.raises(opbench.BadInput, match="have been applied"):
            optimize(model, done.step)
    assert "forward" not in vars(model.norm)


def test_an_applied_model_can_be_copied_pickled_and_compiled(done):
    model, x = Speller(), torch.randn(24, 96)[:, :32]
    expected = model.norm(x)
    applied = apply(model, done.choices)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin.norm.gain *= 2
    torch.testing.assert_close(twin.norm(x), 2 * expected)
    assert applied.swapped_calls == {"rms_norm": 1}
    torch.testing.assert_close((loaded := pickle.loads(pickle.dumps(model))).norm(x), expected)
    apply(loaded, done.choices).undo()
    torch.testing.assert_close(torch.compile(model.norm, backend="eager")(x), expected)
    applied.undo()


def test_choices_for_anything_else_are_refused_by_name(done, tmp_path):
    def edited(change):
        data = json.loads(done.choices.read_text())
        change(data)
        (tmp_path / "edited.json").write_text(json.dumps(data))
        return tmp_path / "edited.json"

    other_eps = Speller()
    other_eps.norm.tiny = 1e-3
    for model, choices, message in [
        (models.Feed(), done.choices, "for the model Speller, not for Feed"),
        (
            Speller().bfloat16(),
            done.choices,
            r"embed.weight is torch.float32 \[48, 96\]; in this one it is torch.bfloat16",
        ),
        (other_eps, done.choices, "norm no longer computes rms_norm"),
        (Speller(), tmp_path / "absent.json", "absent.json"),
        (Speller(), done.plugin, "is damaged"),
    ]:
        with pytest.raises(opbench.BadInput, match=message):
            apply(model, choices)
    with pytest.raises(opbench.BadInput, match="for the device H100, not for"):
        apply(Speller(), edited(lambda data: data["chosen_for"].update(device="H100")))
    code = done.plugin.read_text()
    try:
        done.plugin.write_text(code.replace("0.0005", "0.0006"))
        with pytest.raises(opbench.BadInput, match="unhurried kernel of rms_norm is not the version"):
            apply(Speller(), done.choices)
    finally:
        done.plugin.write_text(code)


def test_the_report_shows_the_step_before_and_after(done, cli):
    printed = " ".join(cli("report", done.folder / "run", "--out", "report").stdout.split())
    assert f"{done.result.speedup:.2f}×" in printed
    assert all(words in printed for words in ("Steps, by the clock", "left out", "Device time by module"))


def test_the_command_says_so_when_nothing_helps(cli, write):
    script = write(
        "net.py", "import torch\ndef build():\n    m = torch.nn.Tanh()\n    return m, lambda: m(torch.ones(9))"
    )
    outcome = cli("optimize", f"{script}:build", "--out", "out")
    assert (outcome.code, "nothing helps" in outcome.stdout) == (0, True), outcome.stderr
    assert apply(torch.nn.Tanh(), "out/choices.json").swapped_calls == {}
    assert "nothing helps" in cli("report", "out").stdout
    for named, message in [("net.py", "FILE.py:FUNCTION"), ("net.py:buidl", "'build'"), ("no.py:f", "no script")]:
        outcome = cli("optimize", named, "--out", "other")
        assert (outcome.code, message in outcome.stderr) == (2, True)


def test_a_step_that_fails_does_nothing_or_cannot_be_repeated_is_one_clear_error(tmp_path):
    model, ids = Speller(), torch.randint(WORDS, (2, 6))
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=1), iter(torch.randint(WORDS, (9, 2, 6)))
    weights = copy.deepcopy(model.state_dict())
    for step, message in [
        (lambda: training_step(model, ids, optimizer)() + 1 / 0, "the step failed: ZeroDivisionError"),
        (lambda: None, "did no work on a device"),
        (lambda: model(next(batches)), "cannot be repeated.*input"),
        (lambda: model.norm(torch.full((2, 32), torch.nan)), "no finite result"),
        ("step", "must be a function"),
    ]:
        with pytest.raises(opbench.OpbenchError, match=message):
            optimize(model, step, tmp_path / "choices.json")
    assert not (tmp_path / "choices.json").exists()
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())
    (tmp_path / "notes.json").write_text("mine")
    with pytest.raises(opbench.BadInput, match="would overwrite"):
        optimize(model, lambda: model(ids), tmp_path / "notes.json")


class Attending(torch.nn.Module):
    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)


def test_an_attention_kernel_must_take_padding_on_the_left_though_the_step_has_none(write, monkeypatch):
    plugin = write(
        "attention.py",
        """
        import torch
        from opbench import Implementation, hookimpl

        def plain(q, k, v, attn_mask, **_):
            return (q @ k.mT / q.shape[-1] ** 0.5).where(attn_mask, -torch.inf).softmax(-1) @ v

        @hookimpl
        def opbench_implementations():
            yield Implementation(
                op="flash_attention", backend="plain", build=lambda _: plain, features={"explicit_mask"}
            )
        """,
    )
    monkeypatch.setattr(race, "_finalists", lambda _, entrants, *__: [(job, True) for job, _ in entrants])
    monkeypatch.setitem(race._SETTINGS, "hazards", False)
    model, x, mask = Attending(), torch.randn(2, 2, 8, 16), torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
    with opbench.Engine("in-process"):
        result = optimize(model, lambda: model(x, mask), backend="plain", plugin=plugin)
    (swap,) = result.left_out
    assert swap.reason.startswith("with padding on the left"), swap.reason


@pytest.mark.gpu
def test_on_a_gpu_kernels_have_cases_and_swaps_keep_the_results(tmp_path):
    torch.manual_seed(0)
    model = Speller(delay=10).cuda()
    step = training_step(model, torch.randint(WORDS, (8, 64), device="cuda"))
    result = optimize(model, step, tmp_path / "choices.json", backend="triton")
    assert (result.account.device, result.coverage > 0.95) == ("cuda:0", True)
    assert "rms_norm" in {swap.op for swap in result.swaps}
    assert [swap for swap in result.left_out if "changes the step's results" in swap.reason] == []
    with apply(model, tmp_path / "choices.json") as applied:
        step()
    assert applied.swapped_calls["rms_norm"] == 1
