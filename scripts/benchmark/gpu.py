"""Times a fit on a GPU beside its floor, a plain PyTorch loop, and the same fit on the CPU.

The floor is the slowest of reading the file, copying it to the card, and the bare product. The file
has just been written, so it is in the page cache if it fits there.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import streampca

COMPONENTS, BLOCK_ROWS, PANEL_COLUMNS = 50, 16_384, 512


def write_rows(path: Path, rows: int, columns: int, device: str) -> None:
    torch.manual_seed(0)
    stored = np.lib.format.open_memmap(path, "w+", np.float32, (rows, columns))
    spreads = torch.arange(1, columns + 1, device=device) ** -0.5
    for start in range(0, rows, BLOCK_ROWS):
        block = torch.randn((min(BLOCK_ROWS, rows - start), columns), device=device) * spreads
        stored[start : start + len(block)] = (block + block.roll(1, 1) + 3).cpu().numpy()
    stored.flush()


def read(path: Path) -> None:
    cores, step = len(os.sched_getaffinity(0)), 1 << 24

    def share(first: int) -> None:
        buffer = bytearray(step)
        with path.open("rb", 0) as file:
            for start in range(first * step, path.stat().st_size, cores * step):
                os.preadv(file.fileno(), [buffer], start)

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(share, range(cores)))


def copy(rows: int, columns: int, device: str) -> None:
    block = torch.empty((min(BLOCK_ROWS, rows), columns), pin_memory=device != "cpu")
    target = torch.empty_like(block, device=device)
    for start in range(0, rows, BLOCK_ROWS):
        target[: rows - start].copy_(block[: rows - start], non_blocking=True)
    target[0, 0].item()


def multiply(rows: int, columns: int, device: str) -> None:
    """Fill one triangle, by panels, from rows that are on the device already."""
    whole = torch.randn((min(BLOCK_ROWS, rows), columns), dtype=torch.float64, device=device)
    gram = whole.new_zeros((columns, columns))
    for start in range(0, rows, BLOCK_ROWS):
        block = whole[: rows - start]
        for first in range(0, columns, PANEL_COLUMNS):
            panel = slice(first, first + PANEL_COLUMNS)
            gram[panel, first:].addmm_(block[:, panel].T, block[:, first:])
    gram[0, 0].item()


def plain_loop(path: Path, device: str) -> np.ndarray:
    stored = np.load(path, mmap_mode="c")
    shift = torch.from_numpy(stored[0]).to(device).double()
    gram, sums = shift.new_zeros((len(shift), len(shift))), torch.zeros_like(shift)
    for start in range(0, len(stored), BLOCK_ROWS):
        block = torch.from_numpy(stored[start : start + BLOCK_ROWS]).to(device).double() - shift
        gram.addmm_(block.T, block)
        sums += block.sum(0)
    covariance = (gram - torch.outer(sums, sums) / len(stored)) / (len(stored) - 1)
    return torch.linalg.eigh(covariance)[0].flip(0)[:COMPONENTS].cpu().numpy()


def fit(path: Path, kernel: str) -> np.ndarray:
    os.environ["STREAMPCA_KERNEL"] = kernel
    return streampca.fit(path, n_components=COMPONENTS, quiet=True).explained_variance


def timed(work: Callable[[], object], runs: int) -> tuple[float, object]:
    """Return the least of some runs' seconds, and the last one's result."""
    seconds = []
    for _ in range(runs):
        started, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--kernel", choices=["cuda", "torch"], default="cuda")
    parser.add_argument("--folder", default=".", help="for the file, of 4 bytes a value")
    given = parser.parse_args()
    device, shape = "cuda" if given.kernel == "cuda" else "cpu", (given.rows, given.columns)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        write_rows(path := Path(folder, "rows.npy"), *shape, device)
        floors = {
            "reading": timed(partial(read, path), 2),
            "copying": timed(partial(copy, *shape, device), 2),
            "the product": timed(partial(multiply, *shape, device), 2),
        }
        fits = {
            "a PyTorch loop": timed(partial(plain_loop, path, device), 2),
            "streampca": timed(partial(fit, path, given.kernel), 2),
            "streampca on the CPU": timed(partial(fit, path, ""), 1),
        }
    name = torch.cuda.get_device_name() if device == "cuda" else "PyTorch's CPU device"
    print(f"{given.rows:,} x {given.columns:,} float32 on {name}\n")
    print("| | Seconds | Difference from the CPU / λ₁ |\n|---|--:|--:|")
    exact = np.asarray(fits["streampca on the CPU"][1])
    for title, (seconds, found) in (floors | fits).items():
        error = "" if found is None else f"{np.abs(found - exact).max() / exact[0]:.0e}"
        print(f"| {title} | {seconds:.2f} | {error} |")
    ours, floor = fits["streampca"][0], max(seconds for seconds, _ in floors.values())
    speed = fits["a PyTorch loop"][0] / ours
    print(f"\nThat is {floor / ours:.0%} of the floor's speed, and {speed:.2f} times the loop's.")


if __name__ == "__main__":
    main()
