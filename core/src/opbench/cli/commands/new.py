"""`opbench new op` and `opbench new vendor`."""

import re
import shlex
from pathlib import Path

import click

import opbench
from opbench import sdk
from opbench.cli.help import shown_in_help
from opbench.cli.options import PATH
from opbench.cli.streams import echo
from opbench.errors import BadInput, quoted

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 40
_TEMPLATES = Path(__file__).parents[1] / "templates"

_out_option = click.option("--out", type=PATH, metavar="DIR", help="The new folder to write.")


@shown_in_help("opbench new op softcap", task="Set up and extend")
@click.group("new")
def command() -> None:
    """Write a package or file to start from."""


@shown_in_help("opbench new op softcap")
@command.command("op")
@click.argument("name")
@_out_option
def _op(name: str, out: Path | None) -> None:
    """Write an op pack: an op, a backend and their tests."""

    name = _checked(name)
    if clash := next((op for op in opbench.catalogue().ops if name in (op.name, *op.aliases)), None):
        raise BadInput(f"{clash.plugin} already has an op called {name}, and two would clash; choose another name")
    _write("op", name, f"opbench_ops_{name}", out)


@shown_in_help("opbench new vendor mychip")
@command.command("vendor")
@click.argument("name")
@_out_option
def _vendor(name: str, out: Path | None) -> None:
    """Write a vendor's package: a platform, a backend and their tests."""

    name, found = _checked(name), opbench.catalogue()
    backends = {backend.name for op in found.ops for backend in op.backends}
    if name in {*backends, *(device.platform for device in found.devices), *found.absent_platforms}:
        raise BadInput(f"there is already a platform or backend called {name}; choose another name")
    _write("vendor", name, f"opbench_vendor_{name}", out)
    echo(f"  opbench run --dataset opinfo --device {name} --set check_only=true")
    echo(f"Without the chip, set OPBENCH_SIMULATE_{name.upper()}=1 to let the host stand in.")


def _checked(typed: str) -> str:
    name = typed.lower().replace("-", "_")
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise BadInput(f"a name is up to {_LONGEST_NAME} letters, digits and _, a letter first; not {quoted(typed)}")
    return name


def _write(kind: str, name: str, package: str, out: Path | None) -> None:
    from string import Template

    distribution = package.replace("_", "-")
    folder = out or Path(distribution)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already exists; choose a new folder with --out")
    starter = sdk.OutputKind("a new package's file", start="(?!)")  # From then on it is the user's.
    fields = {"name": name, "NAME": name.upper(), "package": package, "distribution": distribution}
    places = {"module.py": f"src/{package}/__init__.py", "tests.py": f"tests/test_{name}.py"}
    for template in sorted((_TEMPLATES / kind).glob("*.template")):
        text = Template(template.read_text(encoding="utf-8")).substitute(fields)
        starter.write(folder / places.get(template.stem, template.stem), text)
    starter.write(folder / f"src/{package}/py.typed", "")
    echo(f"wrote {folder}; next:\n  cd {shlex.quote(str(folder))}\n  pip install -e '.[test]'\n  pytest")
