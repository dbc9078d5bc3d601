"""Parquet and Arrow tables, with their values made into those of JSON."""

import base64
import gzip
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollmesh.data.rows import Record, Wanted
from rollmesh.data.text import open_bytes
from rollmesh.errors import InputError, first_line
from rollmesh.jsontext import parse_json

_BATCH_ROWS = 2048
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_ROW_NUMBERS_OF_PANDAS = "__index_level_0__"

Convert = Callable[[Any], Any]


def read_parquet(path: Path, wanted: Wanted) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        with open_bytes(path) as file:
            # Parquet is read from its end, and gzip cannot seek.
            source = pa.BufferReader(file.read()) if isinstance(file, gzip.GzipFile) else file
            table = pq.ParquetFile(source, pre_buffer=False, arrow_extensions_enabled=True)
            yield from table.iter_batches(_BATCH_ROWS, use_threads=False)

    return read_batches(batches(), str(path), wanted)


def read_arrow(path: Path, wanted: Wanted) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        with open_bytes(path) as file:
            if file.peek(6).startswith(b"ARROW1"):
                table = pa.ipc.open_file(file)
                yield from map(table.get_batch, range(table.num_record_batches))
            else:
                yield from pa.ipc.open_stream(file)

    return read_batches(batches(), str(path), wanted)


def read_batches(batches: Iterable[pa.RecordBatch], file: str, wanted: Wanted) -> Iterator[Record]:
    count = 0
    try:
        for whole in batches:
            for start in range(0, whole.num_rows, _BATCH_ROWS):
                batch = whole.slice(start, _BATCH_ROWS)
                names = [name for name in batch.schema.names if name != _ROW_NUMBERS_OF_PANDAS]
                columns = [_values(batch.column(name), name, file, wanted) for name in names]
                for cells in zip(*columns, strict=True):
                    count += 1
                    yield -count, dict(zip(names, cells, strict=False))
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"{file}: cannot read the table: {first_line(error)}") from None


def _values(column: pa.Array, name: str, file: str, wanted: Wanted) -> list[Any]:
    # Arrow gives every object the keys of all the others, as nulls. A template takes those for
    # keys that are present.
    drop_nulls = wanted.holds_prompt(name) or name == wanted.tools_key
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
