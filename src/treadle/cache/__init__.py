"""Accounts for the KV cache and the recurrent states. The values themselves live in the back end.

A model has up to three kinds of cache: for layers with full attention, for those with a sliding window, and for
recurrent ones. Each kind has a `Pool`, and each sequence has a `Table` of what it holds in that pool. A
`SequenceCache` keeps one sequence's tables in step, and the `CacheManager` owns the pools. `disk.py` keeps the
accounts of a cache on disk behind those.
"""
