"""PEFT's adapters on a quantized model. Nothing here imports PEFT before the user's program has."""
