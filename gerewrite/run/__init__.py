"""One run on a model: its steps, their checks, and its report."""
