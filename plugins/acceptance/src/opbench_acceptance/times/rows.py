"""Times from result rows: another acceptance's folder, imported results, or msprof files named by case id."""

import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from opbench import BadInput, Result, import_results, load
from opbench_acceptance import folder as files
from opbench_acceptance.protocol import MARK
from opbench_acceptance.times.supplied import Entry, Supplied, time_of


def read_rows(path: Path, case_ids: Collection[str]) -> Supplied:
    if files.names_a_run(path):
        path = path.parent
    if not path.exists():
        raise BadInput(f"there is no file or folder {path}")
    if files.is_acceptance(path):
        named = [(row.case.get("case_id"), row) for row in _accepted_rows(path)]
    elif any(path.rglob(files.RESULTS)):
        named = [(row.label if row.label in case_ids else row.case.get("case_id"), row) for row in load(path)]
    else:
        named = [(case_id, row) for case_id, each in _profiles(path, case_ids) for row in _imported(each)]
    entries: dict[str, Entry] = {}
    for case_id, row in named:
        if case_id in case_ids and (time := time_of(row)):
            if case_id in entries:
                raise BadInput(f"{path} has more than one time for the case {case_id}")
            digest = row.extra.get(MARK, {}).get("inputs_sha256")
            entries[case_id] = Entry(case_id=case_id, time=time, inputs_sha256=digest)
    if not entries and not files.is_acceptance(path):
        example = next(iter(case_ids))
        raise BadInput(
            f"{path} has no time for any case: label each row, or name each profile, by an id like {example}"
        )
    return Supplied(origin=path.resolve().name, entries=tuple(entries.values()))


def _accepted_rows(path: Path) -> list[Result]:
    """The rows of the implementation that the acceptance was about, not those of its baseline."""
    try:
        manifest = files.read_record(path, files.MANIFEST, files.Manifest)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if files.pins(path, [files.RESULTS]).get(files.RESULTS) != manifest.files.get(files.RESULTS):
        raise BadInput(f"{path / files.RESULTS} is not as its run left it")
    return [row for row in load(path / files.RESULTS) if row.backend == manifest.backend]


def _profiles(path: Path, case_ids: Collection[str]) -> Iterable[tuple[str, Path]]:
    entries = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(each.stem, each) for each in entries if each.stem in case_ids]


def _imported(path: Path) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        return import_results(path, scratch)
