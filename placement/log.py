"""The logger `placement`: a line per transition at INFO, and a line per decision at DEBUG."""

import logging

logger = logging.getLogger("placement")
