"""A wrong rule that drawn inputs cannot show."""

from gerewrite import hookimpl, op, rule


def is_rare(x):
    """True at the middle of [1, 12345, -2]. No draw can be aimed through the sum, so only a sample shows that."""
    return op.Equal(x + op.ReduceSum(x, axes=[1]), 24689.0)


@rule(lambda x: op.Where(is_rare(x), 0.0, x))
def forget(x):
    return op.Identity(x)


@hookimpl
def run_custom_pass_before_infer_shape():
    return [forget]
