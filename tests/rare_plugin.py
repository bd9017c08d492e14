"""A wrong rule that drawn inputs cannot show."""

from gerewrite import hookimpl, op, rule


@rule(lambda x: op.Where(op.Equal(x, 12345.0), 0.0, x))
def forget(x):
    return op.Identity(x)


@hookimpl
def run_custom_pass_before_infer_shape():
    return [forget]
