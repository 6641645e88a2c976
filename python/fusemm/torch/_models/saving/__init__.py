"""`save_pretrained`."""


class Written(dict[str, object]):
    """A `quantization_config` that a save left in a model's config, which unquantized models may share."""
