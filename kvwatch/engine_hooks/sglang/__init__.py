"""The adapter for SGLang.

Imports of it are late: the plugin loads before the engine has published its configuration. A
handler's parameters keep SGLang's names, because the engine passes some of them by keyword.
"""
