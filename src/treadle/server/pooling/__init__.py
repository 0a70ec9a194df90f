"""The routes that embed, rerank, score and classify."""
