import os
import shutil

import pytest

from streampca.storage.stamps import altered_among, has_stamp, stamp

KEYS = ("zarr.json", "scores/zarr.json", "scores/c.0.0")
LONG_AGO = 10**18


def store(path, keys=KEYS):
    """A stamped folder, written long enough ago that any change has a later time."""
    for key in keys:
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_text(key)
    for each in (path, *path.rglob("*")):
        os.utime(each, ns=(LONG_AGO, LONG_AGO))
    stamp(path, "made")
    if not has_stamp(path, "made"):
        pytest.skip("this disk has no extended attributes")
    return str(path)


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize(
    "change",
    [
        lambda path: (path / "scores/c.0.0").write_text("scores/c.0.1"),
        lambda path: (path / "scores/c.0.0").unlink(),
        lambda path: (path / "scores/c.1.0").touch(),
        lambda path: (path / "more").touch(),
        lambda path: shutil.copytree(path / "scores", path / "other"),
        lambda path: shutil.rmtree(path / "scores"),
    ],
)
def test_a_change_is_found_in_any_of_several_folders_that_are_alike(tmp_path, at, change):
    paths = [store(tmp_path / str(number)) for number in range(3)]
    assert not list(altered_among(paths))
    change(tmp_path / str(at))
    assert list(altered_among(paths)) == [paths[at]]


def test_outputs_of_other_shapes_are_not_taken_for_altered(tmp_path):
    shapes = KEYS, (*KEYS, "scores/c.1.0"), KEYS, KEYS[:1], KEYS
    paths = [store(tmp_path / str(number), keys) for number, keys in enumerate(shapes)]
    for name in ("kept", "edited", "unstamped"):
        (tmp_path / name).write_text(name)
        paths += [str(tmp_path / name), paths[0]]
    stamp(tmp_path / "kept", "made")
    stamp(tmp_path / "edited", "made")
    (tmp_path / "edited").write_text("something else")
    (tmp_path / "2/passing").touch()
    (tmp_path / "2/passing").unlink()
    assert list(altered_among([*paths, str(tmp_path / "absent")])) == [str(tmp_path / "edited")]
