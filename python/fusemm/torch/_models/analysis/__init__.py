"""Proofs, from its source, of what a module computes."""
