"""Graph rewrites that are exact up to rounding, one in each file."""
