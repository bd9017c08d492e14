"""The properties of operators that passes and checks ask about."""

import enum


class Trait(enum.Flag):
    """A property of an operator. `op.Add.traits` and `node.traits` are sets of these: `Trait.RANDOM in node.traits`."""

    NONE = 0
    # It works element by element, with NumPy's broadcasting.
    ELEMENTWISE = enum.auto()
    # Its operands may come in any order.
    COMMUTATIVE = enum.auto()
    # Each element of its result is an element of one of its operands, put in another place.
    REARRANGES = enum.auto()
    # It bounds its result to a sign, a range or whole numbers, or passes on the bounds of its operands.
    CONFINES = enum.auto()
    # It may draw random numbers.
    RANDOM = enum.auto()
    # What it makes of a NaN differs between runtimes, and even between the elements of one tensor.
    NAN_UNSPECIFIED = enum.auto()
    # Its definition has constants of 32 bits, so it is no more precise than that in float64.
    FLOAT32_CONSTANTS = enum.auto()
