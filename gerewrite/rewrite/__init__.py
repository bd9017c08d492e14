"""Passes, and running them so that a wrong one leaves no trace."""
