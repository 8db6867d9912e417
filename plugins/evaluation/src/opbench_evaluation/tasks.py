"""The ops that an evaluation is about: installed ones, those of plugin files, or those of a problem set."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from attrs import frozen

import opbench
from opbench import BadInput, Catalogue, OpInfo, Source, sdk
from opbench_evaluation.records import Task
from opbench_kernel_files.definitions import sources as definitions
from opbench_kernel_files.definitions.sources import DefinedProblem
from opbench_kernel_files.sources import kernelbench_problem

PathLike = str | os.PathLike[str]

_PROBLEM = re.compile(r"(\d+)_.+\.py", re.IGNORECASE)
_LEVEL = re.compile(r"level_?(\d+)", re.IGNORECASE)


@frozen
class KernelBenchProblem:
    """A KernelBench problem. One outside any `level<L>` folder has no level, and answers to any."""

    path: Path
    level: int | None
    number: int

    @property
    def op(self) -> str:
        return self.path.stem if self.level is None else f"level{self.level}/{self.path.stem}"

    @property
    def suite(self) -> str:
        return "kernelbench" if self.level is None else f"level{self.level}"


@frozen(kw_only=True)
class TaskSet:
    """Every op that a candidate could be for."""

    catalogue: Catalogue
    sources: tuple[Source, ...]
    problems: dict[str, KernelBenchProblem | DefinedProblem]
    their_calls: bool = False
    """Whether candidates are called as KernelGenBench's tests call them."""

    @property
    def has_definitions(self) -> bool:
        return any(map(self.is_defined, self.problems))

    def is_defined(self, op: str) -> bool:
        """Whether the op is a problem of SOL-ExecBench or flashinfer-bench."""
        return isinstance(self.problems.get(op), DefinedProblem)

    def task(self, op: OpInfo) -> Task:
        if problem := self.problems.get(op.name):
            source = problem.suite
        else:
            source = op.name.partition("::")[0] if "::" in op.name else "other"
        overloads = tuple(op.signatures) if len(op.signatures) > 1 else ()
        return Task(op=op.name, source=source, overloads=overloads, sha256=op.source.sha256 if op.source else None)


def load_task_set(
    plugins: PathLike | Iterable[PathLike], problems: Path | None, datasets: Sequence[str] = ()
) -> TaskSet:
    """The installed ops, with those of the plugin files and of the problems."""
    found = {problem.op: problem for problem in _problems(problems)} if problems else {}
    sources = [*sdk.plugin_sources(plugins), *map(_source_of, found.values())]
    catalogue = opbench.catalogue(sources=sources, dataset=datasets)
    return TaskSet(catalogue=catalogue, sources=tuple(sources), problems=found)


def dataset_names(given: str | Iterable[str]) -> tuple[str, ...]:
    """The datasets that `--dataset` names. `KernelGenBench` is `all`, and `KernelGenBench-aten` is `aten`."""
    names = (name.lower().removeprefix("kernelgenbench").lstrip("-_") or "all" for name in sdk.names(given))
    return tuple(sorted(set(names)))


def names_kernelgenbench(given: str | Iterable[str]) -> bool:
    """Whether `--dataset` has one of KernelGenBench's own names."""
    return any(name.lower().startswith("kernelgenbench") for name in sdk.names(given))


def _source_of(problem: KernelBenchProblem | DefinedProblem) -> Source:
    if isinstance(problem, DefinedProblem):
        return definitions.problem_source(problem.path)
    return kernelbench_problem(problem.path, problem.op)


def _problems(root: Path) -> Sequence[KernelBenchProblem | DefinedProblem]:
    if not root.exists():
        raise BadInput(f"there is no folder {root}")
    if root.is_dir():
        defined = definitions.find_problems(root)
    else:
        beside = definitions.find_problems(root.absolute().parent) if definitions.is_json(root) else []
        defined = [problem for problem in beside if problem.path == root.resolve()]
    return defined or _kernelbench_problems(root)


def _kernelbench_problems(root: Path) -> list[KernelBenchProblem]:
    folder = root.resolve() if root.is_dir() else root.absolute().parent
    inside = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    problems: dict[tuple[int | None, int], KernelBenchProblem] = {}
    for path in sorted(inside) if root.is_dir() else [root.absolute()]:
        level = _LEVEL.fullmatch(path.parent.name)
        if (named := _PROBLEM.fullmatch(path.name)) and (level or path.parent == folder):
            problem = KernelBenchProblem(path, int(level[1]) if level else None, int(named[1]))
            if (other := problems.setdefault((problem.level, problem.number), problem)) != problem:
                raise BadInput(f"{other.path} and {path} are both problem {problem.number}")
    if not problems:
        raise BadInput(f"there is no problem in {root}: no file like level1/19_ReLU.py, and no definition in JSON")
    return sorted(problems.values(), key=lambda problem: (problem.level or 0, problem.number))
