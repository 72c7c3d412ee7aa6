"""scanpy's own pipeline: `python scanpy_pipeline.py COUNTS TOTAL GENES OUTPUT.h5ad`."""

import sys

import scanpy as sc

counts, total, genes, output = sys.argv[1:]
cells = sc.read_h5ad(counts) if counts.endswith(".h5ad") else sc.read_10x_h5(counts)
cells.var_names_make_unique()
sc.pp.normalize_total(cells, target_sum=None if total == "median" else float(total))
sc.pp.log1p(cells)
sc.pp.highly_variable_genes(cells, n_top_genes=int(genes))
sc.pp.scale(cells, max_value=10)
sc.pp.pca(cells, n_comps=10, svd_solver="arpack")
cells.write_h5ad(output)
