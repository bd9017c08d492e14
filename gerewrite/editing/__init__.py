"""What surrounds every edit of a model: its check, its undo, and the types that it leaves in the file."""
