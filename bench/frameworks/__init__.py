"""Times fusemm beside PyTorch and XLA. bench/README.md has the method."""
