"""The plug-in behind `vllm serve MODEL --quantization fusemm`. vLLM finds it by its entry point."""

import logging

__all__ = ["register"]


def register() -> None:
    """Makes "fusemm" a quantization method. vLLM calls this in each of its processes, with or without the switch."""
    from ._releases import misfit

    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from ._switch import FusemmConfig
    except ImportError as error:  # A server that does not ask for fusemm must still start.
        logging.getLogger("vllm.fusemm").warning("%s", misfit(error))
    else:
        register_quantization_config("fusemm")(FusemmConfig)
