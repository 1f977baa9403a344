"""Compiles an optimizer that has no rule: traces its real step and rolls the unrolled loop up again."""
