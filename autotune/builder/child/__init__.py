"""What runs in the builder process. Jobs import onnx inside, so the parent can name them."""
