"""An outcome of two or more classes, and how a model of it is tested."""
