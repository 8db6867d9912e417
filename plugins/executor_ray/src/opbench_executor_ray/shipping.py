"""Carries the files that jobs name to another machine."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from attrs import evolve

from opbench import BadInput, Job

_LARGEST_BYTES = 2 * 2**30


def pack(jobs: Iterable[Job]) -> dict[str, bytes]:
    """The content of the jobs' files by path, with the modules beside them that they import."""
    named = {Path(name) for job in jobs for source in job.sources for name in source.files}
    named |= {Path(job.settings.inputs) for job in jobs if job.settings.inputs}
    paths: set[Path] = set()
    for path in named:
        for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
            _add_with_imports(file, file.parent, paths)
    try:
        if sum(path.stat().st_size for path in paths) > _LARGEST_BYTES:
            raise BadInput(f"the files of some jobs, {min(paths)} among them, pass the limit of 2 GiB for a task")
        return {str(path): path.read_bytes() for path in paths}
    except OSError as error:
        raise BadInput(f"cannot ship {error.filename}: {error.strerror}") from None


def unpack(files: Mapping[str, bytes], root: Path) -> None:
    """Whole paths are kept under `root`, so that files still find their neighbours."""
    for name, content in files.items():
        path = Path(_under(root, name)).resolve()
        if not path.is_relative_to(root.resolve()):
            raise BadInput(f"{name} lies outside the folder that it is shipped to")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def moved(job: Job, root: Path) -> Job:
    """The job, naming the copies under `root`."""
    sources = tuple(evolve(each, files=[_under(root, name) for name in each.files]) for each in job.sources)
    inputs = job.settings.inputs and _under(root, job.settings.inputs)
    return evolve(job, sources=sources, settings=evolve(job.settings, inputs=inputs))


def _under(root: Path, name: str) -> str:
    return str(root / name.lstrip("/"))


def _add_with_imports(file: Path, folder: Path, paths: set[Path]) -> None:
    if file in paths:
        return
    paths.add(file)
    for name in _imported(file) if file.suffix == ".py" else ():
        for module in filter(Path.is_file, (folder / f"{name}.py", *(folder / name).rglob("*.py"))):
            _add_with_imports(module, folder, paths)


def _imported(file: Path) -> Iterator[str]:
    """A file that does not parse imports nothing here, and gets its error where it is loaded."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
