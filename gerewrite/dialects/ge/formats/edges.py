"""The entries of `OpDef.input`, and the fields that repeat them.

GE links by `input` alone. The other fields are brought up to date on the nodes whose inputs have
changed; `dst_name` and `input_name`, which GE itself leaves stale, are not.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

PEER_INDEX = "_src_out_peer_index_for_ge_txt_load"
Edge: TypeAlias = tuple[str, int]


def split_entry(entry: str) -> Edge | None:
    """The producer and its port, which is -1 for a control edge; None for an unconnected slot."""
    name, colon, port = entry.rpartition(":")
    return (name, max(int(port), -1)) if colon else None


def canonical(entries: Iterable[str]) -> list[Edge | None]:
    """The slots, then the control edges, each once."""
    edges = [split_entry(entry) for entry in entries]
    slots = [edge for edge in edges if edge is None or edge[1] >= 0]
    return [*slots, *dict.fromkeys(edge for edge in edges if edge is not None and edge[1] < 0)]


def refresh(after: Any, rewired: set[int]) -> None:
    """Update the graph `after`, in which the nodes at the `rewired` positions have new edges."""
    stale = [op for op in map(after.op.__getitem__, rewired) if op.src_name or op.is_input_const]
    constants = {op.name for op in after.op[:] if op.type == "Const"} if stale else set()
    for op in stale:
        slots = [edge for edge in map(split_entry, op.input) if edge is None or edge[1] >= 0]
        if op.src_name:
            connected = [edge for edge in slots if edge is not None]
            op.src_name[:] = [name for name, _ in connected]
            op.src_index[:] = [port for _, port in connected]
        if op.is_input_const:
            flags = [edge is not None and edge[0] in constants for edge in slots]
            op.is_input_const[:] = flags + [False] * (len(op.is_input_const) - len(flags))


def rank_readers(before: Any, after: Any, rewired: set[int]) -> None:
    """Number the readers of each output from 0, if the graph did so. A new one takes the place of one that has gone."""
    if not any(PEER_INDEX in op.attr for op in before.op):
        return
    old, new = _readers(before.op), _readers(after.op)
    ranks: dict[tuple[str, int], int] = {}
    for edge, readers in new.items():
        known = old.get(edge, {})
        if known.keys() != readers.keys():
            free = iter(sorted(rank for reader, rank in known.items() if reader not in readers))
            places = {reader: known[reader] if reader in known else next(free, len(known)) for reader in readers}
            ranks.update({reader: rank for rank, reader in enumerate(sorted(places, key=places.__getitem__))})
        else:
            ranks.update(known)
    for position, op in enumerate(after.op):
        listed = [ranks.get((op.name, slot), -1) for slot in range(len(op.input))]
        if position in rewired or (PEER_INDEX in op.attr and listed != op.attr[PEER_INDEX].list.i):
            op.attr[PEER_INDEX].list.i[:] = listed


def _readers(ops: Iterable[Any]) -> dict[Edge, dict[tuple[str, int], int]]:
    """For each output, its readers by name and slot, with the rank that each states."""
    readers: dict[Edge, dict[tuple[str, int], int]] = {}
    for op in ops:
        stated = op.attr[PEER_INDEX].list.i if PEER_INDEX in op.attr else ()
        for slot, entry in enumerate(op.input):
            if (edge := split_entry(entry)) is not None:
                others = readers.setdefault(edge, {})
                others[op.name, slot] = stated[slot] if slot < len(stated) else len(others)
    return readers
