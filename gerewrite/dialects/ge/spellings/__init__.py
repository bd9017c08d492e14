"""How each portable operator is written in GE."""
