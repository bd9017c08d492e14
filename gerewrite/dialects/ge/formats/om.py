"""GE's offline model: a container of the graph, its weights and its kernels. Only the first two are read."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from gerewrite.dialects.ge.dialect import GeDialect
from gerewrite.dialects.ge.formats import reader
from gerewrite.dialects.ge.schema import AttrDef
from gerewrite.errors import GerewriteWarning, ReadError, UsageError
from gerewrite.files import wire
from gerewrite.files.reading import Source, Span
from gerewrite.ir.graph import Graph

HEADER = 256
_FIRST_VERSION = 0x10000000
# Kinds of file, types of partition, and the fields of a part of a flow.
_FLOW, _BUNDLE = 3, 5
_GRAPH, _WEIGHTS, _FLOW_MEMBER, _BUNDLE_MEMBER = 0, 1, 7, 24
_PART_NAME, _PART_CONTENT = 1, 3
_STRING_LIST = 1
MAX_PARTITIONS, MAX_NESTING = 1 << 16, 8
Partitions = list[tuple[int, Span]]


class _TableLayout(NamedTuple):
    """A partition table is a count, and then for each partition its type, offset and size."""

    head: struct.Struct
    entry: struct.Struct


_NARROW = _TableLayout(struct.Struct("<I"), struct.Struct("<III"))
_WIDE = _TableLayout(struct.Struct("<I4x"), struct.Struct("<I4xQQ"))


class Member(NamedTuple):
    """A compiled model. One of a dynamic graph has further tables, each for a static part."""

    name: str
    tables: list[Partitions]


class _Header(NamedTuple):
    """What the first 256 bytes say."""

    kind: int
    name: str
    model_count: int
    # Whether it states its length in 64 bits, as releases do that also write offsets so.
    has_wide_length: bool


def read(source: Source, member: str | None = None) -> Graph:
    """Read the model, or of a file that holds several, the one of that name or number."""
    chosen = _choose(list(_members(Span(source, 0, source.size), "", 0)), member, source)
    blobs = wire.Blobs()
    models = [reader.read_message(_one(table, _GRAPH, source), blobs) for table in chosen.tables]
    # The first model has the tables for all, and loses them when it is decompressed.
    for model in reversed(models):
        _decompress(model, models[0], source)
    _attach_weights(models, chosen.tables, blobs, source)
    dialect = GeDialect(models[0], blobs)
    dialect.parts = models[1:]
    dialect.losses.append("the kernels and tasks of the .om are left out")
    return reader.read_model(dialect, source.path)


def _choose(members: list[Member], wanted: str | None, source: Source) -> Member:
    if not members:
        raise ReadError(f"{source.path}: it holds no model")
    listed = ", ".join(f"{number} ({each.name!r})" for number, each in enumerate(members))
    if wanted is None:
        if len(members) > 1:
            message = f"{source.path} holds the models {listed}; the first is read, and --member picks another"
            warnings.warn(message, GerewriteWarning, 3)
        return members[0]
    by_name = [each for each in members if each.name == wanted]
    by_number = [each for number, each in enumerate(members) if str(number) == wanted]
    if not by_name and not by_number:
        raise UsageError(f"{source.path}: it has no member {wanted!r}, only {listed}")
    return (by_name or by_number)[0]


def _members(file: Span, name: str, depth: int) -> Iterator[Member]:
    if depth > MAX_NESTING:
        raise ReadError(f"{file.source.path}: its files are nested more than {MAX_NESTING} deep")
    header = _header(file)
    layout = _WIDE if _has_wide_tables(file, header) else _NARROW
    table, position = _table(file, HEADER, layout, is_bundle=header.kind == _BUNDLE)
    nested = [(type, span) for type, span in table if type in (_FLOW_MEMBER, _BUNDLE_MEMBER)]
    if not nested:
        tables = [table]
        # A flow counts its parts there, whether or not further tables follow.
        while len(tables) < header.model_count and (header.kind != _FLOW or position < file.length):
            table, position = _table(file, position, layout, is_bundle=False)
            tables.append(table)
        yield Member(name or header.name, tables)
    for type, span in nested:
        if type == _BUNDLE_MEMBER:
            yield from _members(span, "", depth + 1)
        else:
            yield from _flow_members(span, depth + 1)


def _header(file: Span) -> _Header:
    path = file.source.path
    if file.length < HEADER:
        raise ReadError(f"{path}: the .om is cut off inside its header")
    head = file.source.read(file.offset, HEADER)
    size, version = struct.unpack_from("<II", head, 4)
    narrow_length, encrypted, _, kind = struct.unpack_from("<IBBB", head, 76)
    (count,) = struct.unpack_from("<I", head, 156)
    (wide_length,) = struct.unpack_from("<Q", head, 184)
    if encrypted == 1:
        raise ReadError(f"{path}: the .om is encrypted, and cannot be read")
    if size != HEADER or not (head.startswith(b"IMOD") or kind == _BUNDLE):
        raise ReadError(f"{path}: the .om is damaged: its header is not GE's")
    declared = wide_length or narrow_length
    # Only the length of a bundle includes its header.
    if kind != _BUNDLE:
        declared += HEADER
    if declared > file.length:
        raise ReadError(f"{path}: the .om is cut off: it has {file.length:,} bytes of {declared:,}")
    has_count = version > _FIRST_VERSION and kind != _BUNDLE
    name = head[84:116].partition(b"\0")[0].decode(errors="replace")
    return _Header(kind, name, count if has_count else 1, bool(wide_length))


def _has_wide_tables(file: Span, header: _Header) -> bool:
    if header.has_wide_length or header.kind == _BUNDLE:
        return True
    if header.kind != _FLOW:
        return False
    # A flow has either form, and its header does not tell which. Read as a wide one, a narrow table does not give
    # partitions that start right behind it and lie within the file.
    try:
        table, _ = _table(file, HEADER, _WIDE, is_bundle=False)
    except ReadError:
        return False
    end_of_table = file.offset + HEADER + _WIDE.head.size + len(table) * _WIDE.entry.size
    return table[0][1].offset == end_of_table and any(span.length for _, span in table)


def _flow_members(part: Span, depth: int) -> Iterator[Member]:
    """A part of a flow is a message with a name and an `.om`. It may also be a function, which has no graph."""
    fields = {
        number: Span(part.source, start, end - start)
        for number, _, _, start, end in wire.fields(part.source, part.offset, part.offset + part.length)
    }
    content = fields.get(_PART_CONTENT)
    if content is not None and _start_of(content, 4) == b"IMOD":
        name = _start_of(fields[_PART_NAME], 256) if _PART_NAME in fields else b""
        yield from _members(content, name.decode(errors="replace"), depth)


def _start_of(span: Span, length: int) -> bytes:
    return span.source.read(span.offset, min(span.length, length))


def _table(file: Span, position: int, layout: _TableLayout, *, is_bundle: bool) -> tuple[Partitions, int]:
    """The partitions that a table lists, and where the next table starts."""
    path = file.source.path
    first_entry = position + layout.head.size
    if first_entry > file.length:
        raise ReadError(f"{path}: the .om is cut off before a partition table")
    (count,) = layout.head.unpack(file.source.read(file.offset + position, layout.head.size))
    end = first_entry + count * layout.entry.size
    if not 0 < count <= MAX_PARTITIONS or end > file.length:
        raise ReadError(f"{path}: the .om is damaged: a table claims {count:,} partitions")
    entries = file.source.read(file.offset + first_entry, end - first_entry)
    base = HEADER if is_bundle else end
    partitions = []
    for type, offset, size in layout.entry.iter_unpack(entries):
        stop = base + offset + size
        if stop > file.length:
            overrun = f"partition {type} runs to byte {stop:,} of {file.length:,}"
            raise ReadError(f"{path}: the .om is damaged or cut off: {overrun}")
        partitions.append((type, Span(file.source, file.offset + base + offset, size)))
        end = max(end, stop)
    return partitions, end


def _one(table: Partitions, wanted: int, source: Source) -> Span:
    found = next((span for type, span in table if type == wanted), None)
    if found is None:
        raise ReadError(f"{source.path}: the .om has no graph")
    return found


def _decompress(model: Any, first: Any, source: Source) -> None:
    """Put the names and the strings of attributes back, where numbers stand for them."""
    if "om_compress_version" not in first.attr or first.attr["om_compress_version"].i != 1:
        return
    keys = ("attr_name_enum", "attr_value_enum", "attrs_use_string_value")
    names, strings, flags = (first.attr.get(key, AttrDef()).list for key in keys)
    tables = _CompressionTables(list(names.s), list(strings.s), list(flags.b))
    try:
        for op in (op for graph in model.graph for op in graph.op):
            for holder in (op, *op.input_desc, *op.output_desc):
                _decompress_attributes(holder.attr, tables)
    except (IndexError, UnicodeDecodeError):
        raise ReadError(f"{source.path}: the .om is damaged: a compressed attribute is not in its tables") from None
    for key in (*keys, "om_compress_version"):
        model.attr.pop(key, None)


class _CompressionTables(NamedTuple):
    names: list[bytes]
    strings: list[bytes]
    # For each name, whether the numbers in its value stand for strings.
    has_strings: list[bool]


def _decompress_attributes(attrs: Any, tables: _CompressionTables) -> None:
    for key in [key for key in attrs if key.startswith("\0")]:
        # After the NUL come the digits of an index in base 127, lowest first, each raised by one.
        index = sum((ord(digit) - 1) * 127**place for place, digit in enumerate(key[1:9]))
        held = attrs[_entry(tables.names, index).decode()]
        held.CopyFrom(attrs[key])
        del attrs[key]
        if not tables.has_strings[index]:
            continue
        if held.HasField("list"):
            held.list.s.extend([_entry(tables.strings, number) for number in held.list.i])
            held.list.val_type = _STRING_LIST
            held.list.ClearField("i")
        else:
            held.s = _entry(tables.strings, held.i)


def _entry(table: list[bytes], index: int) -> bytes:
    if index < 0:
        raise IndexError(index)
    return table[index]


def _attach_weights(models: list[Any], tables: list[Partitions], blobs: wire.Blobs, source: Source) -> None:
    """Give each Const of the first model its bytes. Those of a compiled part lie with that part."""
    # For each graph, the last model that has it: its version of the graph, and its weights.
    homes: dict[str, tuple[Any, Span | None]] = {}
    for model, table in zip(models, tables, strict=True):
        partition = next((span for type, span in table if type == _WEIGHTS), None)
        homes |= {graph.name: (graph, partition) for graph in model.graph}
    for graph in models[0].graph:
        compiled_graph, partition = homes[graph.name]
        compiled = {op.name: op for op in compiled_graph.op if "value" in op.attr}
        for op in graph.op:
            is_empty = op.type in ("Const", "Constant") and "value" in op.attr and not op.attr["value"].t.data
            if is_empty and op.name in compiled:
                op.attr["value"].t.data = _data_of(compiled[op.name], partition, blobs, source)


def _data_of(const: Any, partition: Span | None, blobs: wire.Blobs, source: Source) -> bytes:
    """The bytes of a compiled Const, or a token for them; empty if the file does not have them."""
    tensor = const.attr["value"].t
    if tensor.data:
        return bytes(tensor.data)
    offset = _desc_field(tensor.desc, "data_offset")
    size = _desc_field(tensor.desc, "weight_size")
    if not size and const.output_desc:
        size = _desc_field(const.output_desc[0], "weight_size")
    if not size or partition is None or not partition.length:
        return b""
    if min(offset, size) < 0 or offset + size > partition.length:
        raise ReadError(f"{source.path}: the .om is damaged: the weights of {const.name!r} lie outside their partition")
    return blobs.token(Span(source, partition.offset + offset, size))


def _desc_field(desc: Any, name: str) -> int:
    """A field of a desc, which old files keep as an attribute."""
    return int(desc.attr[name].i if name in desc.attr else getattr(desc, name))
