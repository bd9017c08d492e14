"""The graph representation that both dialects share, and the journal behind its edits."""
