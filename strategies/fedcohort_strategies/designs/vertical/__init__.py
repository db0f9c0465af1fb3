"""A study whose two parties hold different columns of the same patients."""
