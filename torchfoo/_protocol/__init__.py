"""This package defines the messages between caller, agents and ranks, and their channel.

            caller                  agent                       rank
    start   Prepare ──────────────▶
            ◀──────────────── Hello
            Listen ───────────────▶ (the first host only)
            ◀──────────── Listening
            Start ────────────────▶ Attach ───────────────────▶
    call    Submit or Resume ─────────────────────────────────▶ join the group, if need be
            ◀───────────────────────────────────────── Compared (if it has new imports)
            RunControl ───────────▶ (the caller's own host only)
            Submit ───────────────────────────────────────────▶
            ◀────────────────────────────────────────── Running (in its first call)
            ◀─────────────── Output ◀──────── stdout and stderr
            ◀─────────── RankWarning, Record, Progress, Resumed
            ◀────── Request: Prompt, Compare, Callback, Display,
                             ListModules, ReadSource
            Reply ────────────────────────────────────────────▶
            Forward ──────────────▶ a signal ─────────────────▶
            Interrupt ────────────▶ Interrupt, then SIGINT ───▶
            ◀──────────────── Stack (if asked for, or at a crash)
            Abort ────────────────▶ a byte ───────────────────▶ make collectives fail
            Describe ─────────────▶ a byte ───────────────────▶ read nccl's collectives
            ◀───────────────────────── Returned, Quit or Raised (on a GPU, after Raising)
    map     Items ────────────────▶ Items, to a free rank ────▶
            ◀─────────── Unanswered ◀─────────────────── Answer
                                    ◀───────────────── ReturnItems
            Pause ────────────────────────────────────────────▶
    idle    Drop, Forget, EnvironmentUpdate, ResetGroup ──────▶
            Fetch ────────────────────────────────────────────▶
            ◀────────────────────────────────────────── Fetched
    close   Close or Stop ────────▶ Exit ─────────────────────▶ clean up
                                    ◀───────────────── Imported
            ◀───────────────────────────────────── ExitTimedOut
            ◀─────────────── Exited (for each rank)
            ◀───────────────── Done

At any time an agent may send `Refused`, `Terminated` or `ExitTimedOut`, and between hosts both
sides send `Heartbeat`. After `Done` a warm agent waits for the next `Prepare`. An agent passes
small messages on `Sealed`, without unpickling them.

Runs in: all three.
May import: _system, and the basics.
"""
