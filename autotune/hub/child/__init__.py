"""Jobs that import PyTorch, and so run in a child process."""
