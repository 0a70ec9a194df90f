"""Finds the models that are on this machine. It uses no network, and a damaged one is only marked."""
