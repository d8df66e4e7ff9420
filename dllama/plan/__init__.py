"""Decides which device holds what. Pure functions."""
