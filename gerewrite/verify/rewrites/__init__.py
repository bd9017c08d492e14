"""The check of one rewrite: its old nodes against its new ones."""
