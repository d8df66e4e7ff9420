"""Turns a config and a shard into ops."""
