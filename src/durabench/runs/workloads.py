"""Reads workloads, which are TOML files that name a bank, strategies, rounds and faults."""

import codecs
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from durabench.records.errors import BadInputError
from durabench.records.names import choose, hint, quoted
from durabench.records.sizes import KIB, MIB, format_size, parse_duration, parse_size
from durabench.records.verdicts import DEFAULT_FAULTS, NAMED_FAULTS, Fault

WORKLOAD_VERSION = 1
_MAX_FILE_BYTES = 256 * KIB
#: A larger count of rounds or kills is taken for a mistake.
_MOST_REPEATS = 10_000
#: A seed must fit in a signed 64-bit integer.
_SEED_LIMIT = 2**63
_EVERY_FAULT = "all"


def parse_faults(names: Iterable[str]) -> list[Fault]:
    """Return the faults with these names. ``all`` stands for the default faults and the named ones."""
    faults: list[Fault] = []
    for name in names:
        chosen = choose("fault", name, [*Fault, _EVERY_FAULT])
        faults += [*DEFAULT_FAULTS, *NAMED_FAULTS] if chosen == _EVERY_FAULT else [Fault(chosen)]
    return faults


def names_every_fault(names: Iterable[str]) -> bool:
    return any(choose("fault", name, [*Fault, _EVERY_FAULT]) == _EVERY_FAULT for name in names)


def _as_list(value: object) -> object:
    """Let a single name stand for a list of one."""
    return [value] if isinstance(value, str) else value


def _as_faults(value: object) -> object:
    names = _as_list(value)
    return parse_faults(map(str, names)) if isinstance(names, list) else names


def _auto_as_none(value: object) -> object:
    if not isinstance(value, str) or not value.strip().isalpha():
        return value
    if value.strip().lower() != "auto":
        raise BadInputError(f'rounds is {quoted(value)}. Give a number, or "auto".')
    return None


_Count = Annotated[int, Field(ge=1, le=_MOST_REPEATS)]
_Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
_Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
_Names = Annotated[list[str], BeforeValidator(_as_list)]


class Workload(BaseModel):
    """The keys of a workload file, which the docs' reference explains."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    version: int = WORKLOAD_VERSION
    description: str = ""
    shape: str = "transformer"
    #: If this is not given, the size is that of the model which the shape stands for, or else 2 GiB.
    size: _Size | None = None
    from_checkpoint: str | None = None
    shrink_to_fit: bool = False
    strategies: Annotated[_Names, Field(min_length=1)] = ["overwrite", "rename+fsync+dirsync"]
    formats: Annotated[_Names, Field(min_length=1)] = ["torch"]
    filesystems: _Names = []
    #: ``None``, which a file spells ``"auto"``, makes the run adaptive.
    rounds: Annotated[_Count | None, BeforeValidator(_auto_as_none)] = 3
    seed: Annotated[int, Field(ge=0, lt=_SEED_LIMIT)] = 0
    faults: Annotated[list[Fault], BeforeValidator(_as_faults)] = list(DEFAULT_FAULTS)
    kills: Annotated[int, Field(ge=0, le=_MOST_REPEATS)] = 1
    crash_size: _Size = 4 * MIB
    crash_budget: _Duration = 2.0


def built_in() -> dict[str, Path]:
    """Return the built-in workloads by name. They are in the installed package, or in the checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "workloads"
    if not folder.is_dir():
        folder = package.parents[1] / "workloads"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_workload(name_or_path: str) -> tuple[str, Workload]:
    """Return the name and the contents of a built-in workload, or of a TOML file."""
    path = Path(name_or_path).expanduser()
    if path.suffix.lower() != ".toml" and len(path.parts) <= 1:
        known = built_in()
        if name_or_path.lower() in known or not path.is_file():
            path = known[choose("workload", name_or_path, known)]
    try:
        workload = _validated(_parsed(path))
    except BadInputError as error:
        raise BadInputError(f"In the workload {path}: {error}") from None
    if workload.from_checkpoint:
        checkpoint = path.parent / Path(workload.from_checkpoint).expanduser()
        workload = workload.model_copy(update={"from_checkpoint": str(checkpoint)})
    return path.stem, workload


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise BadInputError(f"it is over the limit of {format_size(_MAX_FILE_BYTES)}.")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        remedy = f"Name a TOML file, or one of: {', '.join(built_in())}."
        raise BadInputError(f"{error.strerror}. {remedy}") from None
    except UnicodeError:
        raise BadInputError("it is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise BadInputError("it is nested too deeply. A workload holds only flat lists.") from None
    except ValueError as error:
        raise BadInputError(f"it is not TOML: {error}. Text goes in double quotes.") from None


def _validated(table: dict[str, Any]) -> Workload:
    version = table.get("version")
    if isinstance(version, int) and version > WORKLOAD_VERSION:
        raise BadInputError(f"it is of version {version}. Upgrade durabench to read it.")
    fields = {}
    for key, value in table.items():
        field = key.strip().lower().replace("-", "_")
        if field not in Workload.model_fields:
            raise BadInputError(f"unknown key {quoted(key)}. {hint(key, Workload.model_fields)}")
        if field in fields:
            raise BadInputError(f"the key {field} is given twice. Keep one.")
        fields[field] = value
    if not fields:
        raise BadInputError('it is empty. Start with a line such as size = "2GiB".')
    try:
        return Workload(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        value = quoted(str(first["input"]))
        raise BadInputError(f"{first['loc'][0]} is {value}. {first['msg']}.") from None
