"""scanpy's seurat_v3, and neighbours of our scores: `python THIS COUNTS OURS OUTPUT [BATCH]`."""

import sys

import scanpy as sc

counts, ours, output, *batch = sys.argv[1:]
cells = sc.read_h5ad(counts)
cells.X = cells.X.astype("f8")
sc.pp.filter_genes(cells, min_cells=10)
sc.pp.highly_variable_genes(cells, n_top_genes=60, flavor="seurat_v3", batch_key=[*batch, None][0])
sc.pp.normalize_total(cells, target_sum=1e4)
sc.pp.log1p(cells)
sc.pp.pca(cells, n_comps=5, svd_solver="arpack", dtype="f8")
for each in (cells, reduced := sc.read_h5ad(ours)):
    sc.pp.neighbors(each, n_neighbors=5, transformer="sklearn")
cells.obsp["ours"] = reduced.obsp["distances"]
cells.write_h5ad(output)
