"""GE's own Python API for passes (`ge.graph`, `ge.es`, `ge.passes`), on gerewrite's graphs."""
