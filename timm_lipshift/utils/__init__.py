"""Plumbing that knows nothing of models: whole writes, safe printing, and what to install."""
