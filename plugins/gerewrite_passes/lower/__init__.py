"""The rules that lower an operator which a target refuses, in the order in which they are tried."""

from gerewrite import Pass

RULES: list[Pass] = []
