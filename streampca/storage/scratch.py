"""Some inputs have to be converted once, on disk, before they can be read by rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from streampca.errors import InputError


@dataclass
class Scratch:
    """Scratch space gives each conversion a folder under `root`, and a share of the memory.

    `reserve` takes an input's name, the bytes that each thread needs to convert it, and the most
    threads that could help. It returns how many to use, and raises if even one is over the budget.
    """

    root: Path
    reserve: Callable[[str, int, int], int]
    folders: list[Path] = field(default_factory=list)
    _files: Iterator[int] = field(default_factory=count)

    @classmethod
    def none(cls) -> "Scratch":
        """Return a stand-in for where nothing should need converting, which refuses to."""

        def refuse(name: str, bytes_each: int, most_threads: int) -> int:
            raise InputError(f"{name} cannot be read by rows as it is. Give it as an input itself.")

        return cls(Path(), refuse)

    def new_file(self) -> Path:
        """Name a file that only this process reads, so that workers need not see it."""
        self.root.mkdir(exist_ok=True)
        return self.root / f"{next(self._files)}.rows"

    def new_folder(self) -> Path:
        self.root.mkdir(exist_ok=True)
        self.folders.append(self.root / str(len(self.folders)))
        self.folders[-1].mkdir()
        return self.folders[-1]
