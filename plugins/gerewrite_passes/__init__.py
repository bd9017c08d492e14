"""The built-in passes. This is an ordinary plugin: it uses gerewrite's public names only."""

from gerewrite import Pass, hookimpl
from gerewrite_passes.absolute import insert_abs, remove_abs
from gerewrite_passes.linear import fuse_matmul_add

__all__ = ["fuse_matmul_add", "insert_abs", "remove_abs"]


@hookimpl
def run_custom_pass_before_infer_shape() -> list[Pass]:
    return [insert_abs, remove_abs]


@hookimpl
def run_custom_pass_after_infer_shape() -> list[Pass]:
    return [fuse_matmul_add]
