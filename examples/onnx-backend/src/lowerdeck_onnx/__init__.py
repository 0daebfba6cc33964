"""An example of a whole backend: the target `onnx`."""
