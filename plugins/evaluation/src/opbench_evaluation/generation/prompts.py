"""What a model or an agent is told, and how its code is taken from what it says. Held-out cases never appear."""

import ast
import re
import textwrap
from collections.abc import Sequence

import opbench
from opbench import Job, OpInfo, sdk
from opbench_evaluation.cases import Cases
from opbench_evaluation.evaluation import EvalConfig
from opbench_evaluation.records import HELD_OUT
from opbench_evaluation.signatures import parse_signature
from opbench_kernel_files.definitions.sources import DefinedProblem, statement

_MOST_CASES_SHOWN = 12
_FENCE = re.compile(
    r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*\1`*[ \t]*$|\1[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_THINKING = re.compile(r"\A.*</think>", re.DOTALL)

_RULES = """\
- The file is Python: `@triton.jit` kernels, and plain functions that launch them.
- {torch}
- Compute on the device, from the arguments of each call. Keep nothing that depends on their values between calls.
- Return plain tensors of the right shape and dtype, finished by the time the device is idle. Change no argument \
unless the definition says so.
- Accumulate in fp32 or better: results are held against float64, to the rounding of their dtype.
- Grading also uses other sizes, dtypes, strides and values than those shown. Right comes first, then fast."""
_WITHOUT_TORCH = "Use torch only to allocate, view, copy and cast. Arithmetic by torch or a vendor library is rejected."
_WITH_TORCH = "You may call torch."


def task_texts(config: EvalConfig, ops: Sequence[OpInfo], cases: Cases) -> dict[str, str]:
    """Each op's task, in Markdown."""
    shown = {op.name: [job for job in cases[op.name] if job.label != HELD_OUT] for op in ops}
    installed = [op for op in ops if op.name not in config.task_set.problems]
    definitions = _definitions(installed, their_calls=config.protocol.their_calls)
    rules = _RULES.format(torch=_WITH_TORCH if config.protocol.allow_torch else _WITHOUT_TORCH)
    texts = {}
    for op in ops:
        if isinstance(problem := config.task_set.problems.get(op.name), DefinedProblem):
            body = statement(problem.path)
        elif problem:
            body = _problem_text(sdk.read_text(problem.path))
        else:
            body = _op_text(op, definitions[op.name], shown[op.name])
        texts[op.name] = f"# Write `{op.name}` for {shown[op.name][0].device}\n\n{body}\n\n## Rules\n\n{rules}\n"
    return texts


def prompt(task: str, last_code: str | None = None, failure: str | None = None) -> str:
    """What a model is asked: the task, and its last file with why that failed."""
    parts = [task]
    if failure:
        parts.append(f"## Your last file\n\n````python\n{last_code}\n````\n\n{failure}\n")
    return "\n".join([*parts, "Reply with the whole file in one ```python block.\n"])


def code_in(reply: str) -> str:
    """The last fenced block that defines something, else the longest; a reply with no fence is taken as it is."""
    reply = _THINKING.sub("", reply.replace("\r\n", "\n"))
    blocks = [
        code
        for _, language, code in _FENCE.findall(reply)
        if language.lower() in ("", "py", "python", "python3", "triton")
    ]
    defining = [code for code in blocks if re.search(r"^\s*(def|class) ", code, re.MULTILINE)]
    return textwrap.dedent(defining[-1] if defining else max(blocks, key=len, default=reply)).strip() + "\n"


def _definitions(ops: Sequence[OpInfo], *, their_calls: bool) -> dict[str, str]:
    """Arguments are described at the op's smallest case, since they are really made, on the host."""
    if not ops:
        return {}
    sources = list({sdk.to_json(op.source): op.source for op in ops if op.source}.values())
    small = opbench.plan({op.name: {"preset": "smoke"} for op in ops}, backend="torch", device="cpu", sources=sources)
    examples = {job.op: job.case for job in reversed(small)}
    question = "opbench_evaluation.loaders:definitions"
    return dict(sdk.ask_worker(question, sources=sources, cases=examples, their_calls=their_calls))


def _op_text(op: OpInfo, definition: str, shown: Sequence[Job]) -> str:
    parts = [op.description] if op.description else []
    if op.signatures:
        which = "this function" if len(op.signatures) == 1 else "these functions, one for each overload"
        parts.append(f"Define {which}:\n\n" + "\n".join(_header(signature) for signature in op.signatures.values()))
    parts.append(definition)
    if op.dtypes:
        parts.append(f"The dtypes are {', '.join(op.dtypes)}.")
    listed = "\n".join(f"- {sdk.format_case(job.case)}" for job in shown[:_MOST_CASES_SHOWN])
    return "\n\n".join([*parts, f"## Cases\n\n{listed}"])


def _header(signature: str) -> str:
    """Models copy it, so its types, which are not Python's names, go into a comment."""
    header = parse_signature(signature)
    for argument in (*header.args.posonlyargs, *header.args.args, *header.args.kwonlyargs):
        argument.annotation = None
    bare = f"{header.name}({ast.unparse(header.args)})"
    return f"    def {bare}" + ("" if bare == signature else f"  # {signature}")


def _problem_text(code: str) -> str:
    return (
        "Define `ModelNew`, a `torch.nn.Module` with the constructor and `forward` of this `Model`. Weights are not "
        "copied: create the same layers in the same order, so that they draw the same values.\n\n"
        f"```python\n{code}\n```"
    )
