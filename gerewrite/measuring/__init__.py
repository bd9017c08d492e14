"""What each node costs, and which layer adds the error."""
