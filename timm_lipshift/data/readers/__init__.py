"""One reader per format. Each returns the labelled splits that it finds, by name."""
