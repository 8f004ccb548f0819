"""Everything that imports SGLang or differs between its versions.

Imports are late: the plugin loads before the engine has published its configuration.
"""
