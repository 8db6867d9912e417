"""An agent's `./verify`: grades its kernel.py on the shown cases only, and prints KernelGenBench's JSON."""

import fcntl
import json
import sys
from pathlib import Path
from typing import Any

from attrs import frozen

from opbench import OpbenchError
from opbench.sdk import read_record
from opbench_evaluation.code_files import read_code
from opbench_evaluation.judge import Judge

KERNEL_FILE = "kernel.py"


@frozen(kw_only=True)
class VerifyRequest:
    """`verify.json`. The final grading reads nothing from it, so editing it gains an agent nothing."""

    op: str
    judge: dict[str, Any]
    """The arguments of `Judge`."""
    lock: Path


def make_request(judge: Judge, op: str, *, lock: Path) -> VerifyRequest:
    """What `./verify` needs to grade one op, without the held-out cases."""
    task_set, protocol = judge.config.task_set, judge.config.protocol
    arguments = {
        "device": [device.id for device in judge.devices],
        "plugin": [source.files[0] for source in task_set.sources if source.loader == "plugin"],
        "problems": str(problem.path) if (problem := task_set.problems.get(op)) else None,
        "dataset": [f"KernelGenBench-{name}" if protocol.their_calls else name for name in protocol.datasets],
        "allow_torch": protocol.allow_torch,
        "preset": protocol.presets,
        "keys": protocol.keys,
        "held_out": False,
    }
    return VerifyRequest(op=op, judge=arguments, lock=lock)


def verify(request_file: Path) -> dict[str, Any]:
    """Grades the `kernel.py` beside a `verify.json`, and gives the answer to print."""
    asked = read_record(request_file, VerifyRequest)
    kernel = request_file.with_name(KERNEL_FILE)
    if not kernel.is_file():
        raise OpbenchError(f"there is no {kernel}")
    with Judge(**asked.judge) as judge, asked.lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Agents take turns on the device.
        verdict = judge.grade(asked.op, read_kernel(kernel))
    return {
        "passed": verdict.passed,
        "total_tests": verdict.cases,
        "passed_tests": verdict.passed_cases,
        "failed_tests": verdict.cases - verdict.passed_cases,
        "speedup": verdict.speedup,
        # No case is held out here, so the reason gives nothing away.
        "error": None
        if verdict.passed
        else verdict.feedback
        if verdict.passed_cases < verdict.cases
        else verdict.reason,
    }


def read_kernel(path: Path) -> str:
    """An agent's file as text."""
    return read_code(path).decode("utf-8-sig", errors="replace")


def main() -> int:
    """Prints the answer, and gives 0 if the kernel passed."""
    try:
        answer = verify(Path(sys.argv[1]))
    except OpbenchError as error:
        counts = dict.fromkeys(("total_tests", "passed_tests", "failed_tests"), 0)
        answer = {"passed": False, **counts, "speedup": None, "error": str(error)}
    print(json.dumps(answer))
    return 0 if answer["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
