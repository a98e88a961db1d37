"""What runs inside the user's program.

That may be any environment with Python 3.10 or later, so these modules import only the standard
library, NumPy, onnxruntime and, by relative imports, one another.
"""
