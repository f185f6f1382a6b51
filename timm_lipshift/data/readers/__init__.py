"""One reader per format. Each returns the splits that it finds, by name."""
