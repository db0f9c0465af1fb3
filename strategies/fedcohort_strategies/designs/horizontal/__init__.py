"""The usual study: every site has the same columns, of its own patients."""
