"""A differential test of `optimize`: seeded random models, run in onnxruntime before and after.

`generate` makes a model out of the steps in `sizes`, `layout`, `layers`, `masks` and `control`. `judge` compares,
inside a `worker` process that may crash. `shrink` cuts a failing model down. `python -m random_models` does long runs.
"""
