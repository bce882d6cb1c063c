"""This package exchanges values between ranks, on any device and under any backend.

    basic      `barrier`, `broadcast`, `all_gather` and `all_reduce`
    shares     `shard` and `all_concat`
    transfer   moving bytes and objects for those, a chunk at a time
    host       small Python values, over a separate gloo group

Runs in: any rank, whoever started it.
May import: _protocol, _system, and the basics.
"""
