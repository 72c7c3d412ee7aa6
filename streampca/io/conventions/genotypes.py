"""Genotypes as allele counts, with samples as rows: the labels of any format, and VCF Zarr."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import Declared, Deferred, LabelledArray
from streampca.io.sources.genotypes import (
    CALLS_A_BYTE,
    CODE_OF_COUNT,
    MISSING_CODE,
    SHIFTS,
    copied_genotypes,
    copying_bytes,
)
from streampca.io.sources.source import Axes, Source, split_rows
from streampca.storage.disk import Scratch
from streampca.storage.fetching import overlapped

CALLS = "call_genotype"
VARIANTS, SAMPLES = "variants", "samples"

_CALLS_AT_ONCE, _MOST_THREADS = 1 << 22, 8
_NO_CALL, _NO_COPY = -1, -2  # VCF Zarr's marks of a missing allele, and of a lower ploidy


def along(dimension: str, name: str, values: Sequence[object] | Array) -> Labels:
    """Return values as the labels of the variants or of the samples."""
    array = values if isinstance(values, np.ndarray) else np.array(values, TEXT)
    return Labels.of(name, array, dimensions=(dimension,))


def genotype_array(
    name: str,
    shape: tuple[int, int],
    convert: Callable[[Axes, Scratch], Source],
    of_samples: Sequence[Labels],
    of_variants: Mapping[str, Array],
    others: Sequence[Labels] = (),
) -> LabelledArray:
    """Describe variants by samples.

    Parameters
    ----------
    of_samples
        The labels that go to the scores.
    of_variants
        Any of `id`, `chromosome`, `position`, `counted` and `other`, of which the last are alleles.
    others
        Further labels that options may name.
    """
    names, declared = _names_in(of_variants), Declared()
    if names and "counted" in of_variants:
        pairs = list(zip(of_variants["counted"], of_variants["other"], strict=True))
        # A position can have several variants, which only their alleles tell apart.
        ids = [f"{each}:{min(pair)}:{max(pair)}" for each, pair in zip(names, pairs, strict=True)]
        alleles = along(VARIANTS, "alleles", list(map("/".join, pairs)))
        declared = Declared(column_ids=along(VARIANTS, "id", ids), alleles=alleles)
    coordinates = [*of_samples, *([along(VARIANTS, "variant_id", names)] if names else [])]
    placing = (each for each in ("chromosome", "position") if each in of_variants)
    known = [*coordinates, *(along(VARIANTS, each, of_variants[each]) for each in placing), *others]
    by_name = {each.name: each for each in reversed(known)}
    return LabelledArray(
        name=name,
        shape=shape,
        open=lambda axes: Deferred.converting(lambda scratch: [convert(axes, scratch)]),
        dimensions=(VARIANTS, SAMPLES),
        sample_axis=1,
        coordinates=coordinates,
        find=lambda wanted, dimensions: by_name.get(wanted),
        findable=by_name.keys,
        declared=declared,
    )


def _names_in(of_variants: Mapping[str, Array]) -> list[str]:
    """Name each variant by its id, or else as CHROMOSOME:POSITION. Give none without either."""
    ids = of_variants["id"].tolist() if "id" in of_variants else None
    if not {"chromosome", "position"} <= of_variants.keys():
        return ids if ids and set(ids) != {"."} else []
    places = zip(of_variants["chromosome"], of_variants["position"].tolist(), strict=True)
    return [
        ids[at] if ids and ids[at] not in (".", "") else f"{chromosome}:{position}"
        for at, (chromosome, position) in enumerate(places)
    ]


def as_vcf_zarr(store: Store, node: Node) -> LabelledArray | None:
    """Describe calls as counts of the alleles other than the reference, if the node holds calls."""
    if node.name != CALLS or len(node.shape or ()) != 3 or node.dimensions[:1] == (SAMPLES,):
        return None
    assert node.shape is not None
    name, (variants, samples, ploidy) = store.name_of(node), node.shape
    if ploidy not in (1, 2):
        raise InputError(f"{name} has a ploidy of {ploidy}. Sum its alleles, and give that array.")
    (stored,) = store.sources(node, Axes(node.shape))

    def convert(axes: Axes, scratch: Scratch) -> Source:
        step = stored.band_rows(max(_CALLS_AT_ONCE // max(samples, 1), 1))
        rows = min(step, variants)
        reading = stored.buffer_bytes(rows) + stored.library_bytes(rows) + 8 * rows * samples
        threads = scratch.reserve(name, reading + copying_bytes(samples), _MOST_THREADS)

        def packed(rows: slice) -> Array:
            return _packed(stored.read_once(rows.start, rows.stop).reshape(-1, samples, ploidy))

        blocks = overlapped(packed, split_rows(0, variants, step), threads)
        origin = {key: getattr(stored, key) for key in ("address", "dataset", "watched", "notes")}
        return copied_genotypes(blocks, axes, scratch, name=name, revised=2, **origin)

    beside = {
        each: store.array(join_path(node.parent, each))
        for each in store.names_in(node.parent or "/")
    }
    labels = {key: store.labels(each) for key, each in beside.items() if each and each.shape}
    vectors = [each for each in labels.values() if each.dimensions in ((VARIANTS,), (SAMPLES,))]
    of_samples = [each for each in vectors if each.name == "sample_id"]
    array = genotype_array(
        name, (variants, samples), convert, of_samples, _of_variants(labels), vectors
    )
    return replace(array, revised=2)


def _of_variants(labels: Mapping[str, Labels]) -> dict[str, Array]:
    wanted = ("variant_id", "variant_position", "variant_contig", "variant_allele", "contig_id")
    stored = {key: np.ma.getdata(labels[key].values()) for key in wanted if key in labels}
    found = {
        key: stored[f"variant_{key}"] for key in ("id", "position") if f"variant_{key}" in stored
    }
    if (contigs := stored.get("variant_contig")) is not None:
        found["chromosome"] = stored["contig_id"][contigs] if "contig_id" in stored else contigs
    if (alleles := stored.get("variant_allele")) is not None:
        others = [",".join(filter(None, each)) or "." for each in alleles[:, 1:].tolist()]
        found |= {"counted": np.array(others, TEXT), "other": alleles[:, 0]}
    return found


def _packed(calls: Array) -> Array:
    """Return PLINK's bytes for calls. As there, one copy counts twice, and half a call is none."""
    first, second = calls[..., 0], calls[..., -1]
    second = np.where(second == _NO_COPY, first, second)
    variants, samples = first.shape
    codes = np.zeros((variants, -(-samples // CALLS_A_BYTE) * CALLS_A_BYTE), np.uint8)
    codes[:, :samples] = CODE_OF_COUNT[(first > 0).view(np.uint8) + (second > 0)]
    np.copyto(codes[:, :samples], MISSING_CODE, where=~(np.minimum(first, second) > _NO_CALL))
    packed: Array = sum(codes[:, at::CALLS_A_BYTE] << shift for at, shift in enumerate(SHIFTS))  # type: ignore[assignment]
    return packed
