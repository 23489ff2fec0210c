"""AWS Inferentia2, through Neuron SDK 2.28."""
