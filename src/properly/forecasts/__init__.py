"""The forecast types: their validation, and the operations that scores call."""
