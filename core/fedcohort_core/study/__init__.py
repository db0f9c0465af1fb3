"""What a study file says, and what an outcome, a model family and a design must supply."""
