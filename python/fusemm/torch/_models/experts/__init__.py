"""The experts of a transformers model, on grouped matmuls."""
