"""A run's results, and the parts from which its report is built."""
