"""The operators. Each builds a small graph from its arguments."""
