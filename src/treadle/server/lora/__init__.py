"""The adapters that a server offers as models."""
