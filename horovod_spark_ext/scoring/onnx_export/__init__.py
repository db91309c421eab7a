"""A model as one ONNX graph: its preprocessing, its network and its output columns."""
