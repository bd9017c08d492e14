"""Whether two computations give the same numbers: equal on the samples, different, or unverified."""
