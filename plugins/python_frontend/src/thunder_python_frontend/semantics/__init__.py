"""Python's rules for attributes, operators, variables and formatting, written out so that every read is guarded."""
