"""Follows every page from allocation to release, and fails a request that would misread one.

Work is done when a page changes hands, so a step costs the same whatever the context length. Each
change leaves evidence on the device, of which one bit a step comes back. Only when that bit is set
does the host look at the pages.
"""
