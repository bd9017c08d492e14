"""GE's offline model: a container of the graph, its weights and its kernels. Only the first two are read."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from gerewrite.dialects import wire
from gerewrite.dialects.files import Source, Span
from gerewrite.dialects.ge import reader
from gerewrite.dialects.ge.dialect import GeDialect
from gerewrite.errors import GerewriteWarning, ReadError, UsageError
from gerewrite.ir.graph import Graph

HEADER = 256
_FLOW, _BUNDLE = 3, 5
_GRAPH, _WEIGHTS, _FLOW_MEMBER, _BUNDLE_MEMBER = 0, 1, 7, 24
MAX_PARTITIONS, MAX_NESTING = 1 << 16, 8
Partitions = list[tuple[int, Span]]


class Member(NamedTuple):
    """A compiled model. One of a dynamic graph has further tables, each for a static part."""

    name: str
    tables: list[Partitions]


def read(source: Source, member: str | None = None) -> Graph:
    """Read the model, or of a file that holds several, the one of that name or number."""
    members = list(_members(Span(source, 0, source.size), "", 0))
    if not members:
        raise ReadError(f"{source.path}: it holds no model")
    names = [each.name for each in members]
    listed = ", ".join(f"{number} ({name!r})" for number, name in enumerate(names))
    if member is not None and member not in (*names, *map(str, range(len(names)))):
        raise UsageError(f"{source.path}: it has no member {member!r}, only {listed}")
    if member is None and len(members) > 1:
        warnings.warn(
            f"{source.path} holds the models {listed}; the first is read, and --member picks another",
            GerewriteWarning,
            2,
        )
    chosen = members[0 if member is None else names.index(member) if member in names else int(member)]
    blobs = wire.Blobs()
    models = [reader.read_message(_one(table, _GRAPH, source), blobs) for table in chosen.tables]
    for model in reversed(models):
        _decompress(model, models[0], source)
    dialect = GeDialect(models[0], blobs)
    dialect.parts = models[1:]
    dialect.losses.append("the kernels and tasks of the .om are left out")
    _attach_weights(models, chosen.tables, blobs, source)
    return reader.read_model(dialect, source.path, needs_weights=False)


def _members(file: Span, name: str, depth: int) -> Iterator[Member]:
    path = file.source.path
    if file.length < HEADER:
        raise ReadError(f"{path}: the .om is cut off inside its header")
    if depth > MAX_NESTING:
        raise ReadError(f"{path}: its files are nested more than {MAX_NESTING} deep")
    head = file.source.read(file.offset, HEADER)
    size, version = struct.unpack_from("<II", head, 4)
    old_length, encrypted, _, kind = struct.unpack_from("<IBBB", head, 76)
    (count,), (new_length,) = struct.unpack_from("<I", head, 156), struct.unpack_from("<Q", head, 184)
    if encrypted == 1:
        raise ReadError(f"{path}: the .om is encrypted, and cannot be read")
    if size != HEADER or not (head.startswith(b"IMOD") or kind == _BUNDLE):
        raise ReadError(f"{path}: the .om is damaged: its header is not GE's")
    declared = (new_length or old_length) + HEADER * (kind != _BUNDLE)
    if declared > file.length:
        raise ReadError(f"{path}: the .om is cut off: it has {file.length:,} bytes of {declared:,}")
    tables, position = [], HEADER
    for _ in range(max(count, 1) if version > 0x10000000 and kind not in (_FLOW, _BUNDLE) else 1):
        table, position = _table(
            file, position, is_wide=bool(new_length) or kind in (_FLOW, _BUNDLE), is_bundle=kind == _BUNDLE
        )
        tables.append(table)
    nested = [(type, span) for type, span in tables[0] if type in (_FLOW_MEMBER, _BUNDLE_MEMBER)]
    if not nested:
        yield Member(name or head[84:116].partition(b"\0")[0].decode(errors="replace"), tables)
    for type, span in nested:
        if type == _BUNDLE_MEMBER:
            yield from _members(span, "", depth + 1)
            continue
        fields = {
            number: Span(span.source, a, b - a)
            for number, _, _, a, b in wire.fields(span.source, span.offset, span.offset + span.length)
        }
        # A part of a flow may be a function, not a graph.
        if 3 in fields and fields[3]._replace(length=min(fields[3].length, 4)).read() == b"IMOD":
            yield from _members(
                fields[3], fields[1].read()[:256].decode(errors="replace") if 1 in fields else "", depth + 1
            )


def _table(file: Span, position: int, *, is_wide: bool, is_bundle: bool) -> tuple[Partitions, int]:
    """The partitions that a table lists, and where the next table starts."""
    path, (head, entry) = (
        file.source.path,
        (struct.Struct(each) for each in (("<I4x", "<I4xQQ") if is_wide else ("<I", "<III"))),
    )
    if position + head.size > file.length:
        raise ReadError(f"{path}: the .om is cut off before a partition table")
    (count,) = head.unpack(file.source.read(file.offset + position, head.size))
    end = position + head.size + count * entry.size
    if not 0 < count <= MAX_PARTITIONS or end > file.length:
        raise ReadError(f"{path}: the .om is damaged: a table claims {count:,} partitions")
    partitions, base, listed = (
        [],
        HEADER if is_bundle else end,
        file.source.read(file.offset + position + head.size, count * entry.size),
    )
    for type, offset, size in entry.iter_unpack(listed):
        if base + offset + size > file.length:
            raise ReadError(
                f"{path}: the .om is damaged or cut off: "
                f"partition {type} runs to byte {base + offset + size:,} of {file.length:,}"
            )
        partitions.append((type, Span(file.source, file.offset + base + offset, size)))
        end = max(end, base + offset + size)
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
    names, strings, flags = (
        list(getattr(first.attr[key].list, field)) if key in first.attr else []
        for key, field in zip(keys, "ssb", strict=True)
    )
    ops = [op for graph in model.graph for op in graph.op]
    try:
        for attrs in (holder.attr for op in ops for holder in (op, *op.input_desc, *op.output_desc)):
            for key in [key for key in attrs if key.startswith("\0")]:
                index = sum((ord(digit) - 1) * 127**place for place, digit in enumerate(key[1:9]))
                held = attrs[names[_within(index, names)].decode()]
                held.CopyFrom(attrs[key])
                del attrs[key]
                if flags[index] and held.HasField("list"):
                    held.list.s.extend([strings[_within(number, strings)] for number in held.list.i])
                    held.list.val_type = 1
                    held.list.ClearField("i")
                elif flags[index]:
                    held.s = strings[_within(held.i, strings)]
    except (IndexError, UnicodeDecodeError):
        raise ReadError(f"{source.path}: the .om is damaged: a compressed attribute is not in its tables") from None
    for key in (*keys, "om_compress_version"):
        model.attr.pop(key, None)


def _within(index: int, items: list[bytes]) -> int:
    return index if index >= 0 else len(items)


def _attach_weights(models: list[Any], tables: list[Partitions], blobs: wire.Blobs, source: Source) -> None:
    """Give each Const of the first model its bytes. Those of a compiled part lie with that part."""
    homes = {
        graph.name: (graph, next((span for type, span in table if type == _WEIGHTS), None))
        for model, table in zip(models, tables, strict=True)
        for graph in model.graph
    }
    for graph in models[0].graph:
        home, weights = homes[graph.name]
        twins = {op.name: op for op in home.op}
        for op in graph.op:
            twin = twins.get(op.name)
            if (
                op.type not in ("Const", "Constant")
                or twin is None
                or "value" not in op.attr
                or "value" not in twin.attr
                or op.attr["value"].t.data
            ):
                continue
            tensor = twin.attr["value"].t
            offset, size = (_desc_field(tensor.desc, name) for name in ("data_offset", "weight_size"))
            size = size or next((_desc_field(desc, "weight_size") for desc in twin.output_desc), 0)
            if tensor.data:
                op.attr["value"].t.data = tensor.data
            elif size and weights is not None and weights.length:
                if min(offset, size) < 0 or offset + size > weights.length:
                    raise ReadError(
                        f"{source.path}: the .om is damaged: the weights of {op.name!r} lie outside their partition"
                    )
                op.attr["value"].t.data = blobs.token(Span(source, weights.offset + offset, size))


def _desc_field(desc: Any, name: str) -> int:
    """Old files keep it as an attribute."""
    return int(desc.attr[name].i if name in desc.attr else getattr(desc, name))
