"""`.npz` and safetensors files, and tensors that NumPy cannot take as they are."""

import os

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, invoke, sample

DATA = sample(5000, 6, dtype="f4")
HALVES = DATA.astype(bfloat16)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, order):
    names = np.array([f"r{n}" for n in range(5000)])
    save("a.npz", X=np.asarray(DATA, order=order), names=names, pickled=np.array([{}, []], object))
    assert_exact(streampca.reduce("a.npz", "s.parquet", n_components=2, id_column="names"), DATA)
    assert list(pd.read_parquet("s.parquet")["names"]) == list(names)
    save("b.npz", train=DATA, test=DATA[:9])
    with pytest.raises(InputError, match="more than one array"):
        streampca.fit("b.npz")
    assert_exact(streampca.fit("b.npz", dataset="test"), DATA[:9])


@pytest.mark.parametrize("compressed", [False, True])
def test_scipys_npz(compressed):
    data = np.where(DATA > 0.3, DATA, 0)
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_matrix):
        scipy.sparse.save_npz("a.npz", kind(data), compressed)
        assert_exact(streampca.fit("a.npz"), data)
    scipy.sparse.save_npz("a.npz", scipy.sparse.coo_array(data), compressed)
    with pytest.raises(InputError, match=r"coo matrix. Save its tocsr"):
        streampca.fit("a.npz")


@pytest.mark.parametrize(
    "data",
    [DATA, DATA.astype("f2"), (DATA * 30).astype("i1"), HALVES],
    ids=lambda each: each.dtype.name,
)
def test_safetensors(data):
    weights = (np.arange(5000) % 2).astype(bfloat16)
    save_file({"embeddings": data, "w": weights}, "a.safetensors", {"format": "np"})
    assert_exact(streampca.fit("a.safetensors"), data.astype("f8"))
    assert_exact(
        streampca.fit("a.safetensors", row_mask="w", columns="1:4"), data[1::2, 1:4].astype("f8")
    )
    assert "/embeddings" in invoke("inspect a.safetensors").stdout
    os.truncate("a.safetensors", 9000)
    with pytest.raises(InputError, match="truncated"):
        streampca.fit("a.safetensors")


def test_bfloat16_in_memory():
    for given in (HALVES, da.from_array(HALVES, 2000), iter(np.split(HALVES, 2))):
        assert_exact(model := streampca.fit(given), HALVES.astype("f8"))
    assert_close(model.transform(HALVES), model.transform(HALVES.astype("f4")), atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_with_a_gradient(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(DATA, dtype=getattr(torch, dtype), requires_grad=True)
    data = tensor.detach().double().numpy()
    for given in (tensor, list(tensor.split(2500)), iter(tensor.split(999))):
        assert_exact(model := streampca.fit(given), data)
    assert_close(model.transform(tensor), model.transform(data), atol=1e-14)
