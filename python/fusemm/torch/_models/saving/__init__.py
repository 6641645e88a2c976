"""`save_pretrained`."""
