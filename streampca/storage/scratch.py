"""Room on disk for inputs that have to be converted once before they can be read by rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Scratch:
    root: Path
    # Called with an input's name, the memory that each thread takes to convert it, and the most
    # threads that could help. Returns how many to use, and raises if even one is over the budget.
    reserve: Callable[[str, int, int], int]
    folders: list[Path] = field(default_factory=list)

    def new_folder(self) -> Path:
        self.root.mkdir(exist_ok=True)
        self.folders.append(self.root / str(len(self.folders)))
        self.folders[-1].mkdir()
        return self.folders[-1]
