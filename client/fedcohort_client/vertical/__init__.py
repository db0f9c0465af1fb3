"""A hospital as a party to a vertical study."""
