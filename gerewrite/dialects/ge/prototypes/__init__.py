"""The ports and attributes of GE's operators, and the files that declare them."""
