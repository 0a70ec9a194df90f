"""Warns of images that a conversation has lost."""

import logging

from treadle.frontend.chat import RenderedChat

logger = logging.getLogger("treadle")


def warn_of_omissions(chat: RenderedChat) -> None:
    for reason in dict.fromkeys(chat.omissions):
        logger.warning("an image in a tool's result has become a note: %s", reason)
