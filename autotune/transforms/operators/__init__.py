"""Exact rewrites of single operators that the runtime computes far below the machine's limit."""
