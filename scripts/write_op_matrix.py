"""Writes the manual's table of ops and backends, from the data that `opbench list OP` shows."""

from pathlib import Path

import opbench
from opbench import OpInfo

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/ops/README.md"
_EVERYWHERE = {"torch", "torch-compile"}

_INTRODUCTION = """\
# Operators

<!-- Written by scripts/write_op_matrix.py. Change the op or its backend, then run that script. -->

Each op's page defines its arguments and its work counts. `opbench list OP` prints its keys, defaults, presets and
dtypes, and each backend's main limits. Add `--json` for the names that other tools give those keys.

Every op also has the backend `torch`, and `torch-compile`, which runs only when you name it. A case outside a
backend's limits gives an `unsupported` row that says why. The [`npu` backends](../../how-to/ascend.md) have not run on
real Ascend hardware. [Datasets](../datasets.md) hold further ops.

The mode `fwd_bwd` runs both passes, and its counts are their sum.

| op | passes | other backends |
|---|---|---|
"""


def _link(op: OpInfo) -> str:
    """To the page named after the op, or else the one whose title names it."""
    for page in sorted(PAGE.parent.glob("*.md")):
        if page.stem == op.name or f"`{op.name}`" in page.read_text("utf-8").partition("\n")[0]:
            return f"[`{op.name}`]({page.name})"
    return f"`{op.name}`"


def _row(op: OpInfo) -> str:
    passes = [mode for mode in op.modes if mode != "fwd_bwd"]
    backends = sorted({each.name for each in op.backends} - _EVERYWHERE)
    return f"| {_link(op)} | {', '.join(passes)} | {', '.join(backends)} |\n"


def render() -> str:
    found = opbench.catalogue()
    if broken := [
        f"{each.name}: {each.error}" for each in found.plugins if each.error and each.group.endswith(("ops", "vendors"))
    ]:
        raise RuntimeError(f"the page would lack what these plugins supply: {'; '.join(broken)}")
    usual = sorted((op for op in found.ops if not op.datasets), key=lambda op: (op.plugin, op.name))
    return _INTRODUCTION + "".join(map(_row, usual))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
