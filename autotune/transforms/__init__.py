"""Model in, model out. Only the builder process imports this package."""
