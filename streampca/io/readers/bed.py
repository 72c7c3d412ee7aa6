"""The reader of PLINK's `.bed`, with the `.bim` of its variants and the `.fam` of its samples."""

import os
from collections.abc import Iterator

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT, as_numbers
from streampca.errors import InputError
from streampca.io.conventions.genotypes import SAMPLES, along, genotype_array
from streampca.io.labelled import LabelledArray, Request
from streampca.io.sources.genotypes import CALLS_A_BYTE, copied_genotypes, copying_bytes
from streampca.io.sources.source import Axes, Source, split_rows
from streampca.storage import paths
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, Watched, read_range

_HEADER_BYTES, _BYTES_AT_ONCE, _FIELDS = 3, 1 << 22, 6


def read(place: Place, request: Request) -> LabelledArray:
    """Describe the counts of each variant's first allele, which plink2 makes the alternate one."""
    bim, fam = (_beside(place, suffix) for suffix in (".bim", ".fam"))
    watched = tuple(map(Watched.of, (place, bim, fam)))
    chromosomes, ids, _, positions, counted, other = _columns_of(bim)
    families, samples, _, _, sexes, phenotypes = _columns_of(fam)
    width = -(-len(samples) // CALLS_A_BYTE)
    with place.open() as file:
        size = file.seek(0, os.SEEK_END) - _HEADER_BYTES
    if size != len(ids) * width:
        raise InputError(
            f"{place} has {size:,} bytes of calls, and the {len(ids):,} variants and "
            f"{len(samples):,} samples beside it need {len(ids) * width:,}. Give the three files "
            "as PLINK wrote them."
        )

    def blocks() -> Iterator[Array]:
        with place.open() as file:
            for rows in split_rows(0, len(ids), _BYTES_AT_ONCE // width + 1):
                start, count = _HEADER_BYTES + rows.start * width, rows.stop - rows.start
                yield read_range(file, start, count * width).reshape(count, width)

    def convert(axes: Axes, scratch: Scratch) -> Source:
        scratch.reserve(str(place), copying_bytes(len(samples)) + 4 * _BYTES_AT_ONCE, 1)
        origin = {"name": str(place), "address": place.address, "watched": watched}
        return copied_genotypes(blocks(), axes, scratch, **origin)

    traits = np.ma.masked_equal(np.ma.masked_invalid(as_numbers(phenotypes)), -9)
    return genotype_array(
        str(place),
        (len(ids), len(samples)),
        convert,
        [along(SAMPLES, "family_id", families), along(SAMPLES, "sample_id", samples)],
        {"id": ids, "chromosome": chromosomes, "position": positions.astype(np.int64)}
        | {"counted": counted, "other": other},
        [along(SAMPLES, "sex", sexes), along(SAMPLES, "phenotype", traits)],
    )


def _beside(bed: Place, suffix: str) -> Place:
    name = bed.address.removesuffix(".bed") + suffix
    try:
        if (place := paths.single(name)).is_file():
            return place
    except InputError:
        pass
    raise InputError(f"{bed} is PLINK's, and needs its {suffix} file. Put that beside it.")


def _columns_of(place: Place) -> Array:
    """Return the six columns of a `.bim` or a `.fam`, as text."""
    lines = place.read().tobytes().decode("utf-8-sig", "backslashreplace").splitlines()
    rows = [line.split() for line in lines]
    for number, cells in enumerate(rows, 1):
        if len(cells) not in (0, _FIELDS):
            raise InputError(
                f"{place} has {len(cells)} fields in line {number:,}, and PLINK's have {_FIELDS}. "
                "Write it again with plink2 --make-bed."
            )
    if not any(rows):
        raise InputError(f"{place} is empty. Check that it was copied in full.")
    return np.array(list(filter(None, rows)), TEXT).T
