"""Compiles a graph for one device and replays it."""
