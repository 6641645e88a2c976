"""`from_pretrained`. These modules need transformers and safetensors."""
