"""Seeded genotypes, and files of them as PLINK and bio2zarr lay those out."""

from pathlib import Path

import numpy as np
import pandas as pd
import zarr


def calls(samples=90, variants=400, gaps=0.02, seed=0):
    """Counts of the alternate allele in three populations, which take turns along the rows."""
    random = np.random.default_rng(seed)
    ancestral = random.uniform(0.03, 0.9, variants)
    frequencies = random.beta(9 * ancestral, 9 * (1 - ancestral), (3, variants))
    counts = random.binomial(2, frequencies[np.arange(samples) % 3]).astype(float)
    counts[random.random(counts.shape) < gaps * random.uniform(0, 2, variants)] = np.nan
    return pd.DataFrame(counts).add_prefix("s", axis=0).add_prefix("rs", axis=1)


def write_bed(stem, counts, alleles=None):
    """`alleles` has the one that is counted and the other, for any variant that is not "A G"."""
    codes = np.select([counts.T == 2, counts.T == 1, counts.T == 0], [0b00, 0b10, 0b11], 0b01)
    bits = np.stack([codes & 1, codes >> 1], axis=2).reshape(len(codes), -1)
    Path(f"{stem}.bed").write_bytes(b"\x6c\x1b\x01" + np.packbits(bits, 1, "little").tobytes())
    variants = (
        f"1 {name} 0 {1 + int(name[2:])} {(alleles or {}).get(name, 'A G')}\n" for name in counts
    )
    Path(f"{stem}.bim").write_text("".join(variants).replace(" ", "\t"))
    samples = (f"pop{int(name[1:]) % 3} {name} 0 0 1 -9\n" for name in counts.index)
    Path(f"{stem}.fam").write_text("".join(samples))
    return f"{stem}.bed"


def write_vcf_zarr(stem, counts):
    values = counts.to_numpy().T[..., None]
    arrays = {
        "call_genotype": (
            np.where(np.isnan(values), -1, values > [1, 0]).astype("i1"),
            "variants samples ploidy",
        ),
        "sample_id": (np.array(list(counts.index), "T"), "samples"),
        "variant_id": (np.array(list(counts), "T"), "variants"),
        "variant_position": (np.array([1 + int(name[2:]) for name in counts]), "variants"),
        "variant_contig": (np.zeros(len(values), "i1"), "variants"),
        "variant_allele": (np.array([["G", "A"]] * len(values), "T"), "variants alleles"),
        "contig_id": (np.array(["1"], "T"), "contigs"),
    }
    group = zarr.open_group(f"{stem}.vcz", mode="w", zarr_format=2)
    for name, (array, dimensions) in arrays.items():
        group.create_array(
            name,
            data=array,
            chunks=tuple(min(length, 37) for length in array.shape),
            attributes={"_ARRAY_DIMENSIONS": dimensions.split()},
            fill_value=None,
        )
    return f"{stem}.vcz"
