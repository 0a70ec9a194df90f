"""The models behind one port: which of them a request is for, and which are in memory."""
