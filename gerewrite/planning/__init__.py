"""Streams, events and memory under GE's rules. Without the vendor's kernels, the figures are estimates."""
