"""This package tracks each rank's distributed operations, and finds the rank behind a hang.

    In a rank       operations  counts its collectives, sends and receives
                    waits       samples what it waits for, with `mismatch` and `activity`
    Supervision     stuck       finds the rank that others wait for
                    diagnosis   chooses a failure's root cause
                    escalation  decides when to interrupt, abort and kill

The last three are pure logic. The caller feeds them its agents' messages, and a launcher's ranks
feed them what they read from the store.

Runs in: the caller, and any rank, whoever started it.
May import: _train, _protocol, _system, and the basics.
"""
