"""A scheduler in miniature, which calls the ledger's hooks in the order that SGLang does.

It is for what a whole engine cannot give: thousands of random histories, a device that is late,
and a pool of millions of tokens. It runs on SGLang's real allocators, or on a stand-in.
"""
