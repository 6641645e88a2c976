"""transformers' decoder layers as `project_qkv`, attention and `feed_forward`."""
