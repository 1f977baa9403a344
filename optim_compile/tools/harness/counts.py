"""Reads and writes a table of launch counts: `{"config": {"cpp": 1, "triton": 2}}`, one config a line."""

import json
import shutil
import tempfile
from pathlib import Path

BACKENDS = ("cpp", "triton")
# This stands for a step without a generated kernel, whose ATen ops vary with the version of torch.
EAGER = "eager"

Count = int | str
CountTable = dict[str, dict[str, Count]]

SHIPPED = Path(__file__).parents[2] / "kernel_counts.json"


class TableError(ValueError):
    """A table that cannot be read or written."""


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} appears twice")
        found[key] = value
    return found


def _validate(table: object) -> None:
    if not isinstance(table, dict):
        raise ValueError("expected an object with a row for each config")
    for name, row in table.items():
        if not isinstance(row, dict):
            raise ValueError(
                f'{name!r} must be an object such as {{"cpp": 1, "triton": 2}}, not {json.dumps(row)}'
            )
        for backend, count in row.items():
            if backend not in BACKENDS:
                raise ValueError(f"{name!r} has the key {backend!r}; the back ends are {', '.join(BACKENDS)}")
            if count != EAGER and (type(count) is not int or count < 0):
                raise ValueError(
                    f'{name!r}: {backend!r} must be a count or "{EAGER}", not {json.dumps(count)}'
                )


def read(path: Path) -> CountTable:
    """A file that does not exist yet is an empty table."""
    try:
        table = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        _validate(table)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise TableError(f"{path}: {error}") from error
    return table


def write(path: Path, table: CountTable) -> None:
    rows = (f"  {json.dumps(name)}: {json.dumps(row, sort_keys=True)}" for name, row in sorted(table.items()))
    path = path.resolve()  # A symbolic link must stay one.
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8", newline="\n")
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise TableError(f"cannot write {path}: {error.strerror}") from error


def mismatch(table: CountTable, name: str, backend: str, actual: Count) -> str | None:
    expected = table.get(name, {}).get(backend)
    if expected is None:
        return f"missing row: no expected launches, actual {actual}"
    return None if expected == actual else f"launches: expected {expected}, actual {actual}"
