"""Edits of a whole model, each with its own check: opsets, functions, batches, joins and cuts."""
