"""AnnData stores a data frame as one array for each column. This module reads one as a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABEL_BYTES
from streampca.io.conventions.single_cell import column_of, index_name
from streampca.io.readers.matrix import ROW_LABELS, Matrix, Reading, Rows
from streampca.io.readers.store import Node, Store, joined
from streampca.io.readers.tables.table import NUMBERS, Field, table_matrix
from streampca.io.sources.files import FlatSource
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Watched


def frame_at(store: Store, group: Node, reading: Reading) -> Matrix | None:
    """Describe the data frame that a group holds, or return None if it holds none."""
    if group.text("encoding-type") != "dataframe":
        return None
    name, order = store.name_of(group), np.ravel(group.attributes.get("column-order", []))
    names = [each.decode() if isinstance(each, bytes) else str(each) for each in order]
    found = {each: column_of(store, group, each) for each in (*names, index_name(group))}
    if not all(found.values()):
        raise ValueError("it lacks a column that it lists")
    *columns, index = (replace(each, name=key) for key, each in found.items() if each)
    columns.append(replace(index, name="obs_names" if index.name == "_index" else index.name))

    def holds(column: str, dtype_kind: str) -> str:
        if store.node(joined(group.path, f"{column}/codes")):
            return "categories"
        return NUMBERS if dtype_kind in "biuf" else "text"

    fields = [Field(each.name, holds(each.name, each.dtype.kind)) for each in columns[:-1]]
    rows, watched = index.shape[0], Watched.of(store.place)

    def read(places: Array, label_places: Sequence[int], scratch: Scratch) -> Rows:
        scratch.reserve(name, LABEL_BYTES, 1)
        path = scratch.new_folder() / "values"
        with path.open("wb") as file:
            for column in (columns[place] for place in places):
                if column.shape != (rows,):
                    raise ValueError(f"its column {column.name} has another length than its index")
                for block in column.blocks():
                    file.write(np.ma.filled(block.astype(np.float64), np.nan).tobytes())
        source = FlatSource(
            name=name,
            shape=(rows, len(places)),
            dtype=np.dtype(np.float64),
            address=store.place.address,
            dataset=group.path,
            watched=(watched,),
            place=LocalPlace.of(path),
            offset=0,
            order="F",
        )
        return Rows([source], [columns[place] for place in label_places])

    return table_matrix(name, [*fields, Field(columns[-1].name, ROW_LABELS)], rows, read, reading)
