"""One folder for each kind of outcome."""
