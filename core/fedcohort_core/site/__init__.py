"""A site's own rows, their splits, and the random numbers that hide its counts."""
