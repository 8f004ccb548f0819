"""The SGLang plugin: the only code that runs inside the engine or imports it."""
