"""Finds candidate files in the layouts of other benchmarks, and names new ones."""

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from opbench import BadInput, OpInfo
from opbench.sdk import content_hash, log, one_line
from opbench_evaluation.code_files import LARGEST_CANDIDATE_BYTES, defined_names, read_code
from opbench_evaluation.records import Candidate
from opbench_evaluation.signatures import function_names
from opbench_evaluation.tasks import KernelBenchProblem, TaskSet
from opbench_kernel_files.definitions import sources as definitions

AGENT_FOLDER = "kernels"

_ROUND = re.compile(r"round_?(\d+)", re.IGNORECASE)
_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)[-_.](?:sample_?)?\d+", re.IGNORECASE)
_MOST_NAMED = 5


def find_candidates(root: Path, task_set: TaskSet) -> tuple[list[Candidate], tuple[int, ...]]:
    """The candidates by round, and the rounds, empty ones too. A file that is named after no op is passed over.

    A folder with several samples of an op counts as so many rounds.
    """
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder of candidates" if root.exists() else f"there is no folder {root}")
    rounds = {
        folder: int(named[1])
        for folder in root.iterdir()
        if folder.is_dir() and (named := _ROUND.fullmatch(folder.name))
    }
    folders = rounds or {root: 0, root / AGENT_FOLDER: 0}
    if rounds and (outside := [*_python_files(root), *_python_files(root / AGENT_FOLDER)]):
        log.warning("left out, since they are in none of the round folders: {files}", files=_listed(root, outside))
    named_ops = _ops_by_file_name(task_set)
    found: dict[tuple[int, str], Candidate] = {}
    strays: list[Path] = []
    numbers, added_rounds = set(), 0
    for folder, folder_round in sorted(folders.items(), key=lambda pair: pair[::-1]):
        first, width = folder_round + added_rounds * bool(rounds), 1
        for path, op, number in _samples(folder, task_set, named_ops, strays):
            if not _SAMPLE.fullmatch(path.stem):  # KernelBench's names give the round itself.
                width, number = max(width, number + 1), first + number
            candidate = candidate_of(task_set, root, path, op, number)
            if (other := found.setdefault((number, op.name), candidate)) != candidate:
                raise BadInput(f"{other.file} and {candidate.file} in {root} are both round {other.round} of {op.name}")
        numbers |= {first} if rounds else set()
        added_rounds += width - 1
    for path, name in definitions.find_solutions(root) if task_set.has_definitions else ():
        if task_set.is_defined(name):
            number = next(number for number in itertools.count() if (number, name) not in found)
            found[number, name] = candidate_of(task_set, root, path, task_set.catalogue.op(name), number)
        else:
            strays.append(path)
    _explain_strays(root, strays, task_set, anything_found=bool(found))
    return [found[key] for key in sorted(found)], tuple(sorted(numbers | {key[0] for key in found}))


def candidate_of(task_set: TaskSet, root: Path, path: Path, op: OpInfo, round_number: int = 0) -> Candidate:
    """The record of a file under `root`."""
    code, is_json = read_code(path), definitions.is_json(path)
    overloads: tuple[str, ...] = ()
    if len(op.signatures) > 1 and len(code) <= LARGEST_CANDIDATE_BYTES:
        defined = set(defined_names(code))
        overloads = tuple(
            key for key in op.signatures if defined.intersection(function_names(op.name, op.signatures, key))
        )
    return Candidate(
        op=op.name,
        file=path.relative_to(root).as_posix(),
        round=round_number,
        sha256=content_hash(definitions.solution_files(path)) if is_json else hashlib.sha256(code).hexdigest(),
        overloads=overloads,
        has_published_rule=op.name in task_set.problems,
    )


def file_name(task_set: TaskSet, op: str, round_number: int, *, separator: str = "::") -> str:
    """The name of an op's candidate file in a round."""
    if isinstance(problem := task_set.problems.get(op), KernelBenchProblem):
        return f"level_{problem.level or 0}_problem_{problem.number}_sample_{round_number}_kernel.py"
    return f"{_stem(op, separator)}.py"


def _python_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".py" and path.is_file())


def _samples(
    folder: Path, task_set: TaskSet, named_ops: Mapping[str, OpInfo], strays: list[Path]
) -> Iterator[tuple[Path, OpInfo, int]]:
    """A folder's candidates, each with its op and its place among that op's. Other files are added to `strays`."""
    plain: set[str] = set()
    further: dict[str, list[Path]] = defaultdict(list)
    for path in _python_files(folder):
        sample, numbered = _SAMPLE.fullmatch(path.stem), _NUMBERED.fullmatch(path.stem)
        if sample and (op := _problem_op(task_set, int(sample[1]), int(sample[2]))):
            yield path, op, int(sample[3])
        elif op := named_ops.get(path.stem.lower()):
            plain.add(op.name)
            yield path, op, 0
        elif numbered and (op := named_ops.get(numbered[1].lower())):
            further[op.name].append(path)
        else:
            strays.append(path)
    for inner in folder.glob("*"):
        # Python files beside a JSON are parts of that solution, or of its problem.
        if (op := named_ops.get(inner.name.lower())) and not any(inner.glob("*.json")):
            further[op.name] += _python_files(inner)
    for name, paths in further.items():
        for number, path in enumerate(sorted(paths, key=_natural_order), start=name in plain):
            yield path, task_set.catalogue.op(name), number


def _natural_order(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path


def _stem(op: str, separator: str) -> str:
    return op.replace("/", "__").replace("::", separator)


def _ops_by_file_name(task_set: TaskSet) -> dict[str, OpInfo]:
    ops = task_set.catalogue.ops
    names = [*((alias, op) for op in ops for alias in op.aliases), *((op.name, op) for op in ops)]
    return {_stem(name, separator).lower(): op for name, op in names for separator in ("__", "::")}


def _problem_op(task_set: TaskSet, level: int, number: int) -> OpInfo | None:
    for name, problem in task_set.problems.items():
        if isinstance(problem, KernelBenchProblem) and problem.number == number and problem.level in (level, None):
            return task_set.catalogue.op(name)
    return None


def _explain_strays(root: Path, strays: list[Path], task_set: TaskSet, *, anything_found: bool) -> None:
    if not task_set.problems and any(_SAMPLE.fullmatch(path.stem) for path in strays):
        raise BadInput(f"{root} holds KernelBench solutions: give the folder of their problems with --problems")
    if strays:
        unknown = BadInput.unknown("op", strays[0].stem, (op.name for op in task_set.catalogue.ops))
        if not anything_found:
            raise BadInput(f"no file in {root} is named after an op: {unknown}")
        files = _listed(root, strays)
        log.warning("left out, since no op has such a name: {files}; {advice}", files=files, advice=unknown.advice)
    if not anything_found:
        raise BadInput(f"there is no candidate in {root}: they are named like round_0/aten::add.py or aten__add.py")


def _listed(root: Path, paths: list[Path]) -> str:
    names = ", ".join(one_line(path.relative_to(root).as_posix()) for path in paths[:_MOST_NAMED])
    return names + (f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else "")
