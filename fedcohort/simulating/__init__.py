"""The parts of a whole federation on one machine."""
