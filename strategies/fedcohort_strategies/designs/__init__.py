"""The kinds of study. Each lists its methods in order, and words its own report."""
