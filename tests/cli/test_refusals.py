"""Bad input: status 2, one line with the file, the cause and the remedy, and nothing changed."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

import streampca
from tests.helpers import contents, invoke, sample, write_hdf5, write_npy, write_zarr

DATA = sample(50, 4)


def with_value(value):
    data = DATA.copy()
    data[31, 2] = value
    return data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("bad"))
        write_hdf5("good.h5", DATA)
        write_zarr("good.zarr", DATA)
        for name, data in {
            "nan": with_value(np.nan),
            "inf": with_value(np.inf),
            "huge": with_value(1e200),
            "none": DATA[:0],
            "one": DATA[:1],
            "narrow": DATA[:, :3],
            "cube": DATA.reshape(25, 2, 4),
            "vector": DATA[0],
            "text": DATA.astype("S8"),
            "complex": DATA.astype(complex),
            "short": DATA,
        }.items():
            write_hdf5(f"{name}.h5", data)
            write_npy(f"{name}.npy", data)
        os.truncate("short.h5", 2500)
        os.truncate("short.npy", 1000)
        write_hdf5("two.h5", DATA, "train")
        write_hdf5("two.h5", DATA, "test")
        write_zarr("broken.zarr", DATA)
        Path("broken.zarr/zarr.json").write_text("{")
        Path("notes.txt").write_text("a,b\n1,2\n")
        Path("utf16.txt").write_text("good.h5\n", encoding="utf-16")
        Path("empty.h5").touch()
        for name in ("photo.h5", "photo.jpg"):
            Path(name).write_bytes(b"\xff\xd8\xff\xe0" + bytes(range(256)))
        scipy.io.savemat("old.mat", {"X": DATA})
        Path("photos.zarr").mkdir()
        Path("photos.zarr/cat.jpg").write_text("precious")
        Path("link.h5").symlink_to("good.h5")
        with zipfile.ZipFile("things.zip", "w") as archive:
            archive.writestr("thing.bin", b"")
        streampca.reduce("good.h5", "scores.zarr", n_components=2, model="model.h5")
        streampca.fit(DATA + 1, n_components=2, output="other.h5")
        with h5py.File(shutil.copy("model.h5", "future.h5"), "a") as file:
            file.attrs["format_version"] = 99
        return Path.cwd()


REFUSALS = {
    "fit absent.h5 -o m.h5": "absent.h5 does not exist",
    "fit day-*.h5 -o m.h5": r"No file matches day-\*",
    "fit @absent.txt -o m.h5": "absent.txt cannot be read",
    "fit @utf16.txt -o m.h5": "utf16.txt is not UTF-8",
    "fit @notes.txt -o m.h5": r"a,b \(from @notes.txt\) does not exist",
    "fit notes.txt -o m.h5": "notes.txt has 1 row",
    "fit photo.h5 -o m.h5": "photo.h5 is a picture",
    "fit photo.jpg -o m.h5": "photo.jpg is a picture",
    "fit old.mat -o m.h5": "old.mat is a MATLAB file older than v7.3",
    "fit empty.h5 -o m.h5": "empty.h5 is empty",
    "fit short.h5 -o m.h5": "short.h5 is truncated",
    "fit short.npy -o m.h5": "short.npy is truncated",
    "fit broken.zarr -o m.h5": "broken.zarr/zarr.json is truncated or corrupt",
    "fit photos.zarr -o m.h5": "photos.zarr is a folder but not a Zarr store",
    "fit things.zip -o m.h5": "things.zip is a zip file but not a Zarr store",
    "fit two.h5 -o m.h5": r"two.h5 .* /test \(50 x 4 float64\), /train .* --dataset",
    "fit two.h5 -d trian -o m.h5": "Did you mean --dataset /train",
    "fit text.h5 -o m.h5": "text.h5 holds no matrix of numbers",
    "fit text.h5 -d X -o m.h5": "/X in text.h5 holds .*S8 values",
    "fit complex.npy -o m.h5": "complex.npy holds complex128",
    "fit cube.h5 --sample-axes 3 -o m.h5": "cube.h5 has no axis '3'",
    "fit cube.h5 --sample-axes 0,1,2 -o m.h5": "leave at least one for the columns",
    "fit good.h5 --columns 9 -o m.h5": "no column '9' for --columns",
    "fit good.h5 --exclude 0: -o m.h5": "leaves none of the columns",
    "fit good.h5 --column-mask keep -o m.h5": "Beside /X in good.h5 there is no 'keep'",
    "fit good.h5 --missing skip -o m.h5": "--missing cannot be 'skip'",
    "fit good.h5 --solver iterative -o m.h5": "Give -k a count",
    "fit good.h5 -k 2 --solver iterative --shard 0/2 -o m.h5": "no moments to merge",
    "fit good.h5 --tolerance 1e-3 -o m.h5": "--tolerance is for --solver iterative",
    "reduce good.h5 -k 2 -o s.nc --dtype float16": "NetCDF, which has no float16",
    "fit vector.npy -o m.h5": "vector.npy has 1 dimension",
    "fit good.h5 nan.npy -o m.h5": "nan.npy: row 31, column 2 .*NaN",
    "reduce inf.h5 -k 2 -o s.zarr": "/X in inf.h5: row 31, column 2 .* inf",
    "fit huge.h5 -o m.h5": "huge.h5: row 31, column 2 .* overflow",
    "transform model.h5 good.h5 nan.h5 -o s.npy": "nan.h5: row 31, column 2",
    "fit none.h5 -o m.h5": "none.h5 has 0 rows",
    "fit one.npy -o m.h5": "one.npy has 1 row,",
    "transform model.h5 none.npy -o s.npy": "none.npy has no rows",
    "fit good.h5 -k 5 -o m.h5": "good.h5 has 4 columns, too few for 5 .* Lower -k to 4",
    "fit good.h5 narrow.h5 -o m.h5": "narrow.h5 has 3 columns, but /X in good.h5 has 4",
    "transform model.h5 narrow.h5 -o s.npy": "narrow.h5 has 3 columns, but the model .* 4",
    "inverse model.h5 good.h5 -o s.npy": "4 columns, but a row of the model's scores has 2",
    "inverse other.h5 scores.zarr -o s.npy": "scores.zarr holds the scores of model",
    "inverse other.h5 scores.zarr/scores -o s.npy": "holds the scores of model",
    "fit ~nobody-at-all/x.h5 -o m.h5": "does not exist",
    "fit good.h5 -o m.h5 --scheduler local --cluster c.toml": "Give just one",
    "transform future.h5 good.h5 -o s.npy": "future.h5 has model format 99.* Upgrade",
    "inspect future.h5": "future.h5 has model format 99",
    "transform good.h5 model.h5 -o s.npy": "good.h5 is not a streampca model",
    "transform good.zarr model.h5 -o s.npy": "good.zarr is absent or is not a model file",
    "merge notes.txt -o m.h5": "notes.txt is damaged or is not a streampca model",
    "merge model.h5 model.h5 -o m.h5": "both cover rows 0 to 49",
    "merge model.h5 -o model.h5 --overwrite": "would change the input",
    "merge model.h5 -o other.h5 --dry-run": "other.h5 already exists",
    "merge model.h5 -o other.h5": "other.h5 already exists",
    "reduce good.h5 -k 2 -o scores.zarr": "scores.zarr already exists. Pass --overwrite",
    "reduce good.h5 -k 2 -o scores.zarr --dry-run": "scores.zarr already exists",
    "reduce nan.h5 -k 2 -o s.zarr --model model.h5": "model.h5 already exists",
    "reduce nan.h5 -k 2 -o absent/s.zarr": "there is no folder absent",
    "reduce good.h5 -k 2 -o s.xlsx": "suffix of s.xlsx",
    "reduce good.h5 -k 2 -o good.h5 --overwrite": "would change the input",
    "reduce good.h5 -k 2 -o link.h5 --overwrite": "would change the input",
    "reduce good.zarr -k 2 -o good.zarr/s.zarr": "would change the input",
    "transform model.h5 good.h5 -o model.h5 --overwrite": "would change the input",
    "reduce good.h5 -k 2 -o s.h5 --model ./s.h5": "would change the output s.h5",
    "reduce good.h5 -k 2 -o photos.zarr --overwrite": "neither a file nor a Zarr store",
    "fit nan.h5 -o m.h5 --memory 1MB": r"nan.h5 needs .* Raise --memory to \d+MB",
    "fit good.h5 -o m.h5 --memory lots": "--memory cannot be 'lots'",
    "fit good.h5 -o m.h5 -k 0": "-k cannot be '0'",
    "fit good.h5 -o m.h5 -k 1.0": "-k cannot be '1.0'",
    "fit good.h5 -o m.h5 -k nan": "-k cannot be 'nan'",
    "fit good.h5 -o m.h5 --ddof 2": "--ddof cannot be '2'",
    "fit good.h5 -o m.h5 --workers 0": "--workers cannot be '0'",
    "fit good.h5 -o m.h5 --shard 4/4": "--shard cannot be '4/4'",
    "fit good.h5 -o m.h5 --precision half": "--precision cannot be 'half'",
    "reduce good.h5 -k 2 -o s.h5 --dtype int8": "--dtype cannot be 'int8'",
}


@pytest.mark.parametrize(("line", "message"), REFUSALS.items())
def test_refusal(folder, monkeypatch, line, message):
    monkeypatch.chdir(folder)
    before = contents()
    result = invoke(line if line.startswith("inspect") else f"{line} --quiet")
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)
    assert contents() == before


def test_an_output_too_large_for_the_disk_is_refused_up_front():
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("X", (2 * shutil.disk_usage(".").total // 4000, 1000), "f4")
    result = invoke("reduce vast.h5 -k 1000 -o scores.npy")
    assert result.exit_code == 2
    assert "free. Make room" in result.stderr


def test_a_file_that_another_program_is_writing():
    program = "import h5py; file = h5py.File('data.h5', 'a'); print(flush=True); input()"
    write_hdf5("data.h5", DATA)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as writer:
        writer.stdout.readline()
        result = invoke("fit data.h5 -o model.h5")
        writer.communicate(b"\n")
    assert "data.h5 is open for writing in another program" in result.stderr


def test_python_keywords_are_checked_too():
    with pytest.raises(streampca.InputError, match="Did you mean 'standardize'"):
        streampca.fit(DATA, standardise=True)
    with pytest.raises(streampca.InputError, match="no option 'whiten'"):
        streampca.transform(streampca.fit(DATA), DATA, "scores.npy", whiten=True)
    with pytest.raises(streampca.InputError, match="n_components cannot be True"):
        streampca.fit(DATA, n_components=True)
    model = streampca.fit(DATA, n_components=np.int32(2), no_center=True, memory=2e9)
    assert (model.n_components, model.mean.any()) == (2, False)
