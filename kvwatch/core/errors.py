"""Errors whose message is written for the person who ran the command."""


class KvwatchError(Exception):
    """An operation could not be carried out. Commands exit 1."""


class InputError(KvwatchError):
    """An argument, setting or file is wrong. Commands exit 2."""


class FormatError(InputError):
    """A stored record is damaged, or has a format version that this release cannot read."""
