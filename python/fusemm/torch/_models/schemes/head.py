"""What becomes of the tie between an embedding and an output head that was quantized."""

from typing import Any


def untie(model: Any) -> None:
    """The head now has weights of its own, which `tie_weights` must not replace, and which a reader must load.

    Where the config's flag stands for other ties too, as in T5, it has to stay.
    """
    head, ties = model.get_output_embeddings(), getattr(model, "all_tied_weights_keys", {})
    keys = {f"{name}.weight" for name, module in model.named_modules() if module is head}
    if len(ties) == 1 and not keys.isdisjoint((*ties, *ties.values())):
        ties.clear()
        for config in model.config, model.config.get_text_config():
            config.tie_word_embeddings = False
