"""What runs on the workers of a Keras fit or evaluation."""
