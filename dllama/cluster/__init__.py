"""The root, its workers and the messages between them."""
