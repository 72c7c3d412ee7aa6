"""scanpy on several 10x folders: `python scanpy_samples.py WAY OUTPUT.h5ad FOLDER...`."""

import sys

import anndata
import scanpy as sc

way, output, *folders = sys.argv[1:]
cells = anndata.concat(
    {each: sc.read_10x_mtx(each) for each in folders}, label="file", index_unique="_"
)
cells.X = cells.X.astype("f8")
cells.var["mt"] = cells.var_names.str.startswith("MT-")
sc.pp.calculate_qc_metrics(cells, qc_vars=["mt"], percent_top=None, inplace=True)
sc.pp.filter_cells(cells, min_genes=40)
cells = cells[cells.obs["pct_counts_mt"] < 5, ~cells.var["mt"]].copy()
if way == "pearson":
    sc.experimental.pp.highly_variable_genes(cells, n_top_genes=50, subset=True)
    sc.experimental.pp.normalize_pearson_residuals(cells)
else:
    sc.pp.normalize_total(cells, target_sum=1e4)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=50, batch_key="file")
    cells = cells[:, cells.var["highly_variable"]].copy()
    sc.pp.regress_out(cells, ["total_counts", "pct_counts_mt"] if way == "counts" else "file")
    sc.pp.scale(cells, max_value=10 if way == "counts" else None)
sc.pp.pca(cells, n_comps=5, svd_solver="arpack", dtype="f8", mask_var=None)
cells.write_h5ad(output)
