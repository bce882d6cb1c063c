"""This package runs in the caller, the process in which a decorated function is called.

    Any world      interface      what every kind of world offers; start here
                   local          a world of one, in this process
                   thread_safe    lets any thread use a world
                   conclusion     from the ranks' outcomes to a value or an error
                   map            `Ranks.map`; `rounds` runs it where no caller feeds the ranks
    Started ranks  world          packs each call, and restarts it
                   supervisor     the event loop, for `rank_set`, `step` and `running_map`
                   feed           a map's items and results
                   states         copies the ranks' changes back to the caller's objects
                   hosts, layout  which hosts there are, and which ranks each gets
                   agents         one `connection` to each host, with its `heartbeat`
                   services       answers the ranks' requests, with `sources` for code
                   output         shows and keeps what the ranks print and log
                   signals        defers the caller's signals
                   environment_updates  sends environment changes to running ranks
                   control        starts the control process, for `_payload/mirror`

Runs in: the caller.
May import: _options, _rank, _payload, _watch, _train, _protocol, _system, and the basics.
"""
