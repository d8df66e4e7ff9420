"""Loads a model and generates with it."""
