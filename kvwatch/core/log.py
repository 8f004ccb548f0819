"""The one logger."""

import logging

log = logging.getLogger("kvwatch")
