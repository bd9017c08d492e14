"""GE graphs: `.air` files and `ge_proto` dumps."""
