"""What a benchmark measured, the ratios that follow, and its JSON form. It imports no torch."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from .cells import EAGER_PATHS, FLOOR, OUR_PATHS, TORCH_PATHS, Cell

KERNEL_SLACK, EAGER_SLACK = 1.05, 1.15


class Ratio(NamedTuple):
    path: str
    against: str
    speedup: float

    @property
    def excess(self) -> float:
        """The path's time as a share of the most that it may take."""
        return 1 / self.speedup / (EAGER_SLACK if self.path in EAGER_PATHS else KERNEL_SLACK)

    @property
    def is_behind(self) -> bool:
        return self.excess > 1


@dataclass
class CellResult:
    cell: Cell
    seconds: dict[str, float] = field(default_factory=dict)
    library: str = "torch"  # The `torch-` paths ran this library's class.
    bytes_moved: int = 0
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # It says why a path was not timed.
    inapplicable: str | None = None

    def label(self, path: str) -> str:
        return path.replace("torch-", f"{self.library} ")

    def ratio(self, path: str) -> Ratio | None:
        counterparts = (f"torch-{path}",) if path in EAGER_PATHS else TORCH_PATHS
        timed = [counterpart for counterpart in counterparts if counterpart in self.seconds]
        if path not in OUR_PATHS or path not in self.seconds or not timed:
            return None
        best = min(timed, key=self.seconds.__getitem__)
        return Ratio(path, best, self.seconds[best] / self.seconds[path])

    @property
    def ratios(self) -> list[Ratio]:
        return [ratio for ratio in map(self.ratio, OUR_PATHS) if ratio]

    def over_floor(self, path: str) -> float | None:
        return self.seconds[path] / self.seconds[FLOOR] if FLOOR in self.seconds else None

    def bandwidth(self, path: str) -> float:
        return self.bytes_moved / self.seconds[path]

    def to_dict(self) -> dict[str, object]:
        ratios = {
            ratio.path: {"against": ratio.against, "speedup": ratio.speedup, "behind": ratio.is_behind}
            for ratio in self.ratios
        }
        over_floor = {path: self.over_floor(path) for path in self.seconds if path != FLOOR}
        return asdict(self) | {"cell": self.cell._asdict(), "ratios": ratios, "over_floor": over_floor}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "CellResult":
        own = {name: saved[name] for name in cls.__dataclass_fields__}
        seconds = {path: float(value) for path, value in saved["seconds"].items()}
        if not all(0 < value < float("inf") for value in seconds.values()):
            raise ValueError("a time is not a positive number")
        cell = Cell(**saved["cell"] | {"threads": int(saved["cell"]["threads"])})
        own.update(cell=cell, seconds=seconds, bytes_moved=int(saved["bytes_moved"]))
        return cls(**own)


@dataclass
class Run:
    torch_version: str
    hardware: str
    copy_bandwidth: float | None = None  # It is in bytes a second, and measured only on a card.
    results: list[CellResult] = field(default_factory=list)

    def worst_first(self) -> list[tuple[CellResult, Ratio]]:
        pairs = [(result, ratio) for result in self.results for ratio in result.ratios]
        return sorted(pairs, key=lambda pair: -pair[1].excess)

    def to_json(self) -> str:
        return (
            json.dumps(vars(self) | {"results": list(map(CellResult.to_dict, self.results))}, indent=2) + "\n"
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "Run":
        saved = json.loads(text)
        return cls(**saved | {"results": list(map(CellResult.from_dict, saved["results"]))})
