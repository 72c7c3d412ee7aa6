"""This module measures the selections that a virtual dataset stores."""

from collections.abc import Iterator

from h5py import h5s


def _blocks(space: h5s.SpaceID, shape: tuple[int, ...]) -> h5s.SpaceID:
    """Return the selection of `space` as finite hyperslabs of an array of `shape`.

    A stored selection may be "all" with no extent, or may run on without limit.
    """
    if space.get_select_type() == h5s.SEL_ALL:
        slab = [(0, 1, 1, length) for length in shape]
    elif not space.is_regular_hyperslab():
        return space
    else:
        slab = list(zip(*space.get_regular_hyperslab(), strict=True))
        for axis, length in enumerate(shape[: len(slab)]):
            start, stride, count, block = slab[axis]
            if count == h5s.UNLIMITED:
                count = max(-(-(length - start) // stride), 0)
            if block == h5s.UNLIMITED:
                block = max(length - start, 0)
            slab[axis] = start, stride, count, block
    starts, strides, counts, blocks = zip(*slab, strict=True)
    finite = h5s.create_simple(shape if len(shape) == len(slab) else (1,) * len(slab))
    finite.select_hyperslab(starts, counts, strides, blocks)
    return finite


def each_block(space: h5s.SpaceID, shape: tuple[int, ...]) -> Iterator[h5s.SpaceID]:
    """Yield a selection for each block along the axis on which `space` runs on without limit."""
    axis = space.get_regular_hyperslab()[2].index(h5s.UNLIMITED)
    starts, strides, counts, blocks = map(list, space.get_regular_hyperslab())
    counts[axis] = 1
    for start in range(starts[axis], shape[axis], strides[axis]):
        block, starts[axis] = h5s.create_simple(shape), start
        block.select_hyperslab(*map(tuple, (starts, counts, strides, blocks)))
        yield block


def count(space: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """Return how many values `space` selects from an array of `shape`."""
    return int(_blocks(space, shape).get_select_npoints())


def bounds(space: h5s.SpaceID, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the first and last corners of the box around a selection, both inclusive.

    Both are empty tuples if nothing is selected.
    """
    return _blocks(space, shape).get_select_bounds() or ((), ())


def add_selection(union: h5s.SpaceID, space: h5s.SpaceID, shape: tuple[int, ...]) -> None:
    """Add what `space` selects from an array of `shape` to `union`, in place."""
    blocks = _blocks(space, shape)
    if blocks.is_regular_hyperslab():
        start, stride, count, block = blocks.get_regular_hyperslab()
        union.select_hyperslab(start, count, stride, block, h5s.SELECT_OR)
        return
    for first, last in blocks.get_select_hyper_blocklist():
        union.select_hyperslab(tuple(first), tuple(last - first + 1), op=h5s.SELECT_OR)
