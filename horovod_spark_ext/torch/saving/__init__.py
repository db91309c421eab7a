"""A network as files: its pickled structure, and its weights as safetensors."""
