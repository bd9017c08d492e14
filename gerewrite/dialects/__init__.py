"""File formats: reading, writing, and the spelling of portable operators in each."""
