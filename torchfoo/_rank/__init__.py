"""A rank calls the user's function, usually in a process that is started for that.

    In any rank         invocation   calls the function; no other file does
                        errors       describes what it has raised
                        callbacks    `on_caller`
                        silence      hides the output of a world of one
    In a started one    main         its main loop; start here
                        calls        runs each step, and reports how it went
                        states       what it keeps of a call, to tell what has changed
                        process      its connection to the agent, its streams and its environment
                        patches      `breakpoint()`, `input()` and the like
                        sources      imports the caller's modules on another host
                        script       runs the command's script
                        exiting      its exit

Runs in: a rank, which in a world of one is the caller's process.
May import: _payload, _watch, _train, _protocol, _system, and the basics.
"""
