"""The messages between the caller, the agents and the ranks, and the channel that carries them.

            caller                      agent                        rank
    start   Prepare ──────────────────▶
            ◀──────────────────── Hello
            Listen ───────────────────▶ (the first host only)
            ◀──────────────── Listening
            Start ────────────────────▶ Attach ────────────────────▶
    call    Submit ───────────────────────────────────────────────▶ join the group
            ◀─────────────────────────────────────────────── Running call the function
            ◀─────────────────── Output ◀─────── stdout and stderr
            ◀─────────────────────────────── Record, Progress, Resumed
            ◀─────────────────────────────────────────────── Request (Prompt or Compare)
            Reply ────────────────────────────────────────────────▶
            Forward ──────────────────▶ a signal ──────────────────▶
            ◀─────────────────────────────── Returned, Raised or Quit
    close   Close or Stop ────────────▶ Exit ──────────────────────▶ clean up
            ◀─────────────────────────────────────────── Overstayed
            ◀─────────────────── Exited (for each rank)
            ◀───────────────────── Done

At any time an agent may send `Refused` or `Terminated`, and between hosts both sides send
`Heartbeat`. After `Done` a warm agent waits for the next `Prepare`.

Runs in: all three.
May import: the basics.
"""
