"""The `gerewrite` command."""
