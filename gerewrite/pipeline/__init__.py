"""Hooks, plugins and stages: which passes run, and in what order."""
