"""What plugins may rely on stays. Run this file as a script to record names that have been added."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import opbench
from opbench import hookspecs, testing

ROOT = Path(__file__).parents[3]
RECORD = Path(__file__).with_name("public_api.txt")
HOOKS = [name for name in vars(hookspecs) if name.startswith("opbench_")]
PLUGIN_MODULES = [
    "opbench_ops_attention",
    "opbench_ops_matmul",
    *(f"opbench_kernel_files.{each}" for each in ("model", "python_text", "sources", "toolchain", "worker.calling")),
]


def parameters(value):
    """Words such as `path`, `out=` (optional), `.keys=` (by keyword only), `*ops` and `**keys`."""
    if not (
        inspect.isfunction(inspect.unwrap(value)) or (inspect.isclass(value) and inspect.isfunction(value.__init__))
    ):
        return []
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "."}
    return [
        marks.get(each.kind.name, "") + each.name + "=" * (each.default is not each.empty)
        for each in inspect.signature(value).parameters.values()
    ]


def surface():
    found = {f"hook.{name}": [] for name in HOOKS}
    of_plugins = [(importlib.import_module(name), f"{name}.") for name in PLUGIN_MODULES]
    for module, prefix in ((opbench, ""), (testing, "testing."), *of_plugins):
        for name in module.__all__:
            value = getattr(module, name)
            found[prefix + name] = parameters(value)
            owners = (
                [each for each in value.__mro__ if each.__module__.startswith("opbench")]
                if inspect.isclass(value)
                else []
            )
            for member in {each for owner in owners for each in vars(owner) if not each.startswith("_")}:
                found[f"{prefix}{name}.{member}"] = parameters(getattr(value, member))
    return dict(sorted(found.items()))


def still_accepts(old, new):
    """Whether every call that fitted `old` fits `new`."""
    bare = [each.strip(".=") for each in new]
    positional = [each.strip("=") for each in old if each[0] not in "*."]
    required = {each.strip(".") for each in new if each[0] != "*" and not each.endswith("=")}
    return (
        [each.strip("=") for each in new[: len(positional)]] == positional
        and all(each.strip(".=") in bare for each in old)
        and required <= {each.strip(".") for each in old}
    )


def test_no_public_name_or_signature_disappears():
    now = surface()
    recorded = {name: old for name, *old in map(str.split, RECORD.read_text().splitlines())}
    assert len(recorded) > 100
    assert [name for name, old in recorded.items() if name not in now or not still_accepts(old, now[name])] == []


def test_a_plugin_takes_only_declared_names_from_another():
    taken = {
        f"{node.module}.{name.name}"
        for package in [*ROOT.glob("plugins/*/src/opbench_*"), *ROOT.glob("vendor_*/src/opbench_*")]
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match(rf"(?!{package.name}\b)opbench_", node.module or "")
        for name in node.names
    }
    assert taken
    assert taken - surface().keys() == set()


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b= .c=", True),
        ("a= b= c= .d=", True),
        ("a b=", False),
        ("b= a .c=", False),
        ("a b .c=", False),
        ("a .b= .c=", False),
        ("a b= .c= .d", False),
    ],
)
def test_which_changes_of_signature_break_callers(new, accepted):
    assert still_accepts(["a", "b=", ".c="], new.split()) == accepted


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_has_docs_and_a_test_that_implements_it(hook):
    assert getattr(hookspecs, hook).__doc__
    assert re.search(rf"^\| `{hook}` \|", (ROOT / "docs/plugins.md").read_text(), re.MULTILINE)
    assert any(f"def {hook}(" in path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))


if __name__ == "__main__":
    RECORD.write_text("".join(" ".join([name, *words]) + "\n" for name, words in surface().items()))
