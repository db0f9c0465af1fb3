"""What logistic regression and the perceptron share: layers of weights, and their training."""
