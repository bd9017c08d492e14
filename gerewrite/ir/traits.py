"""The properties of operators that passes and checks ask about."""

import enum


class Trait(enum.Flag):
    """A property of an operator. `op.Add.traits` and `node.traits` are sets of these: `Trait.RANDOM in node.traits`."""

    NONE = 0

    # Which elements it reads, and where it puts them

    # It works element by element, with NumPy's broadcasting.
    ELEMENTWISE = enum.auto()
    # Its operands may come in any order.
    COMMUTATIVE = enum.auto()
    # Each element of its result is an element of one of its operands, put in another place.
    REARRANGES = enum.auto()
    # It rearranges only its first operand, without indices, into one result.
    COPIES = enum.auto()
    # It copies all the elements, and keeps their order.
    RESHAPES = enum.auto()
    # It takes a part of its first operand, as from a table.
    LOOKS_UP = enum.auto()
    # It keeps some elements and replaces others, as a mask does.
    SELECTS = enum.auto()
    # It reads only the shape of its operand.
    READS_SHAPE = enum.auto()
    # It scales the sizes of its operand by floating-point factors.
    RESIZES = enum.auto()
    # Only a run tells the size of its result. That is no larger than its operands, or as large as they say.
    SIZED_BY_VALUES = enum.auto()

    # What it computes

    # It adds or subtracts its operands.
    ADDS = enum.auto()
    # It divides by its second operand, for the quotient or the remainder.
    DIVIDES = enum.auto()
    # It compares two operands, and gives a boolean.
    COMPARES = enum.auto()
    # It converts its operand to another dtype.
    CASTS = enum.auto()
    # It converts between floats and quantised numbers. Runtimes choose their integer kernels by such nodes.
    QUANTIZES = enum.auto()
    # It sums products of its operands, as a layer of a network does. Its result may be any numbers.
    MIXES = enum.auto()
    # Each element of its result is a sum, a product, a mean or an extreme over whole axes.
    REDUCES = enum.auto()
    # Each element of its result is the plain sum of some elements of its operand.
    SUMS = enum.auto()
    # Its result grows with the length of an axis, or with the number of trips.
    ACCUMULATES = enum.auto()
    # Its result may be a length, a position or a count.
    COUNTS = enum.auto()
    # It may draw random numbers.
    RANDOM = enum.auto()
    # Its random numbers do not depend on the elements of an operand.
    NOISE = enum.auto()

    # How its result follows its operands

    # It jumps or bends where one operand meets another, or meets a floating-point attribute.
    THRESHOLD = enum.auto()
    # Its result jumps at fixed values of its operand, and is constant between them.
    JUMPS = enum.auto()
    # It is linear in each operand while the others are constant, or nearly so.
    LINEAR = enum.auto()
    # It repeats, so a large operand needs every digit.
    PERIODIC = enum.auto()
    # It grows exponentially.
    EXPONENTIAL = enum.auto()
    # It is infinite at 0.
    POLE = enum.auto()
    # It approaches a limit. How a formula gets there is lost below an ulp of 1, even in float64.
    SATURATES = enum.auto()
    # It bounds its result to a sign, a range or whole numbers, or passes on the bounds of its operands.
    CONFINES = enum.auto()
    # It comes to the ends of its range at 0, far out, or again and again, so random inputs get there too.
    REACHES_ENDS = enum.auto()
    # It gives one result for 0 and for -0.
    IGNORES_ZERO_SIGN = enum.auto()
    # No element of its result is negative, unless one of its operand is.
    KEEPS_SIGN = enum.auto()
    # It gives NaN for a NaN, and for nothing else.
    KEEPS_NAN = enum.auto()
    # An additive mask passes through it on the way to a Softmax.
    KEEPS_MASK = enum.auto()
    # Its results are about as large, and as exact, as its operands let them be.
    KEEPS_MAGNITUDE = enum.auto()

    # How precise it is, and how far runtimes agree on it

    # It only picks, counts or repeats elements, so runtimes agree on it for any dtype and any number.
    COMPUTES_NOTHING = enum.auto()
    # Runtimes agree on it exactly for finite numbers, and for integers that wrap round.
    EXACT = enum.auto()
    # Runtimes agree on it up to rounding, for finite floats.
    ROUNDS_ALIKE = enum.auto()
    # What it makes of a NaN differs between runtimes, and even between the elements of one tensor.
    NAN_UNSPECIFIED = enum.auto()
    # Its definition has constants of 32 bits, so it is no more precise than that in float64.
    FLOAT32_CONSTANTS = enum.auto()
    # It does no arithmetic, and its result does not take the dtype of an operand.
    OWN_DTYPE = enum.auto()
