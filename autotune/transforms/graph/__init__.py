"""What transforms share: normalization, shapes, and editing a graph."""
