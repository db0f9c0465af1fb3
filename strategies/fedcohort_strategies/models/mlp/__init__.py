"""The multilayer perceptron, and FedMA, which only it can use."""
