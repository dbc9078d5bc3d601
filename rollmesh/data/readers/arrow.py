"""Parquet and Arrow tables, with their values made into those of JSON."""

import base64
import gzip
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollmesh.data.example import ColumnSpec, FileRow, fold
from rollmesh.data.readers.encoding import open_bytes
from rollmesh.errors import InputError, first_line
from rollmesh.limits import MIB
from rollmesh.utils.json import parse_json

_BATCH_ROWS = 2048
_BATCH_BYTES = 4 * MIB
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_ROW_NUMBERS_OF_PANDAS = "__index_level_0__"

Convert = Callable[[Any], Any]


def parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """A Parquet file in batches of bounded size."""
    with open_bytes(path) as file:
        # Parquet is read from its end, and gzip cannot seek.
        source = pa.BufferReader(file.read()) if isinstance(file, gzip.GzipFile) else file
        table = pq.ParquetFile(
            source, buffer_size=MIB, pre_buffer=False, arrow_extensions_enabled=True
        )
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            read = partial(table.iter_batches, row_groups=[number], use_threads=False)
            # The stated size counts a value that many rows share only once.
            row_bytes = max((first.nbytes for first in islice(read(1), 1)), default=0)
            size = max(group.total_byte_size, row_bytes * group.num_rows)
            yield from read(_rows_at_once(group.num_rows, size))


def arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """The batches of an Arrow file or stream."""
    with open_bytes(path) as file:
        source = file if isinstance(file, gzip.GzipFile) else pa.memory_map(str(path))
        if file.peek(6).startswith(b"ARROW1"):
            table = pa.ipc.open_file(source)
            yield from map(table.get_batch, range(table.num_record_batches))
        else:
            yield from pa.ipc.open_stream(source)


class Table:
    """The rows of Arrow batches, and what `datasets` has noted about their labels."""

    def __init__(
        self, batches: Callable[[], Iterable[pa.RecordBatch]], file: str, spec: ColumnSpec
    ) -> None:
        self._batches = batches
        self._file = file
        self._spec = spec
        self._class_names: dict[str, list[str]] = {}

    def read(self) -> Iterator[FileRow]:
        file, spec, count = self._file, self._spec, 0
        try:
            for whole in self._batches():
                if not count:
                    noted = parse_json((whole.schema.metadata or {}).get(b"huggingface", "{}"))
                    self._class_names = dict(_class_names(noted.get("info", {}).get("features")))
                names = [name for name in whole.schema.names if name != _ROW_NUMBERS_OF_PANDAS]
                step = _rows_at_once(whole.num_rows, whole.nbytes)
                for start in range(0, whole.num_rows, step):
                    batch = whole.slice(start, step)
                    columns = [_values(batch.column(name), name, file, spec) for name in names]
                    for cells in zip(*columns, strict=True):
                        count += 1
                        yield -count, dict(zip(names, cells, strict=False))
        except (pa.ArrowException, KeyError, ValueError) as error:
            raise InputError(f"{file}: cannot read the table: {first_line(error)}") from None

    def read_label(self, label: Any, key: str) -> Any:
        """The label, with a `ClassLabel`'s number replaced by the name of its class."""
        if not self._class_names or not (names := self._class_names.get(fold(key))):
            return label
        if isinstance(label, list):
            return [self.read_label(item, key) for item in label]
        if label not in range(len(names)):
            raise ValueError(
                f"the label is {label}, which is none of its {len(names)} classes: it is hidden or "
                'missing. Use a split or rows that have labels, or set label_key to ""'
            )
        return names[label]


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))


def _class_names(feature: Any, key: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each `ClassLabel` in the features, by its dotted key. A list has its items' key."""
    if isinstance(feature, list):
        yield from _class_names(feature[0], key)
    elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        yield key, feature.get("names", [])
    elif isinstance(feature, dict) and "_type" in feature:
        yield from _class_names(feature.get("feature"), key)
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _class_names(inner, f"{key}.{fold(name)}" if key else fold(name))


def _values(column: pa.Array, name: str, file: str, spec: ColumnSpec) -> list[Any]:
    # Arrow gives every object the keys of all the others, as nulls. A template takes those for
    # keys that are present.
    drop_nulls = spec.holds_prompt(name) or name == spec.tools_key
    try:
        convert = _converter(column, drop_nulls)
        values: list[Any] = column.to_pylist()
        return [_apply(convert, value) for value in values] if convert else values
    except (ValueError, OverflowError) as error:
        raise InputError(f"{file}: cannot read the column {name!r}: {first_line(error)}") from None


def _converter(array: pa.Array, drop_nulls: bool) -> Convert | None:
    """What to do to each of the array's values. None where they are right as they are."""
    kind = array.type
    if isinstance(array, pa.DictionaryArray):
        return _converter(array.dictionary, drop_nulls)
    if isinstance(array, pa.MapArray):
        of_item = _converter(array.items, drop_nulls)
        return lambda pairs: {str(key): _apply(of_item, item) for key, item in pairs}
    if isinstance(array, _LISTS):
        inner = _converter(array.flatten(), drop_nulls)
        return (lambda items: [_apply(inner, item) for item in items]) if inner else None
    if isinstance(array, pa.StructArray):
        return _struct_converter(array, drop_nulls)
    if isinstance(array, pa.ExtensionArray):
        if isinstance(kind, pa.JsonType):
            return parse_json
        return str if isinstance(kind, pa.UuidType) else _converter(array.storage, drop_nulls)
    if pa.types.is_floating(kind):
        return _number if kind == pa.float64() else _short_number
    if kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        return _bytes_as_text
    if pa.types.is_decimal(kind):
        return lambda number: format(number, "f")
    if pa.types.is_duration(kind):
        return lambda span: span.total_seconds()
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return lambda moment: moment.isoformat()
    if kind in (*_TEXTS, pa.bool_(), pa.null()) or pa.types.is_integer(kind):
        return None
    raise ValueError(f"JSON has nothing like its type, {kind}")


def _struct_converter(array: pa.StructArray, drop_nulls: bool) -> Convert | None:
    fields = {field.name: array.field(index) for index, field in enumerate(array.type)}
    inner = {name: _converter(field, drop_nulls) for name, field in fields.items()}
    has_nulls_to_drop = drop_nulls and any(field.null_count for field in fields.values())
    if not (has_nulls_to_drop or any(inner.values())):
        return None
    return lambda struct: {
        name: _apply(inner[name], value)
        for name, value in struct.items()
        if value is not None or not drop_nulls
    }


def _apply(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _number(value: float) -> float | None:
    """pandas writes NaN for a missing value."""
    return value if math.isfinite(value) else None


def _short_number(value: float) -> float | None:
    """A 32-bit 0.1 is 0.1, and not 0.10000000149."""
    return _number(float(str(np.float32(value))))


def _bytes_as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return base64.b64encode(data).decode()
