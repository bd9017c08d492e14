"""Choosing a target, and lowering a model until the target takes it. `rewrite/target.py` says what a target is."""
