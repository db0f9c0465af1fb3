"""A study with differential privacy. The exit gate adds the noise to its answers."""
