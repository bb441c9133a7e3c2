"""The blocks that a `TFModel` subclass builds its network from."""
