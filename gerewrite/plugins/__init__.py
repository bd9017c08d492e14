"""Hooks and plugins: which passes run, at which stage, and in what order."""
