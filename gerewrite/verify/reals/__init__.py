"""Proofs in exact arithmetic, for regions with sums in them. `docs/proofs.md` is the guide to this package."""
