"""The check of a whole model."""
