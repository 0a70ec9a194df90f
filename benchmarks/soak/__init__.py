"""Mixed, rude and malformed traffic against one `treadle serve` on loopback, for as long as it takes to show a leak.

    python -m benchmarks.soak --requests 200000

It needs the `dev` extra, since the tests' own functions make its tiny models. It ends with the status 1 if

- an answer differs from that of a second server, which takes one request at a time and has no caches and no drafts;
- a reply or a line of the log has a 5xx, or a malformed request gets anything but a 4xx with a message;
- a request or a block is left over after a round, or memory or the prefix cache on disk passes its bound;
- a mechanism that the traffic is meant to reach was never used;
- memory, descriptors, threads or processes grow after the first tenth, by the rule in `growth.py`.
"""
