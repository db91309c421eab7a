"""What the PyTorch and Lightning estimators share. Nothing here imports Lightning."""
