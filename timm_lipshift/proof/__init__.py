"""From layers and their bounds to radii."""
