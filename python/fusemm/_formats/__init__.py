"""Weight formats, and how checkpoints store them, as data. Nothing here imports a framework."""
