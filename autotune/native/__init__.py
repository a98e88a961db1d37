"""Native kernels: their C source, the code that is generated for a model, and the compiler."""
