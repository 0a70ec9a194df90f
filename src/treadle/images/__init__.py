"""Images on their way into a prompt: read from what a caller gave, then resized and cut as a family wants them.

Pillow is imported only once there is an image.
"""
