"""This package makes a rank's process look like the caller's: modules, settings, seeds and logging.

Each rank imports the user's modules, and then takes the caller's value of everything that a fresh
import wouldn't reproduce. One extra import, in a *control process*, tells which values those are:

    caller                      each rank                   control process
    describe its modules ─────▶ import them, and compare
           ◀─────────────────── the values that differ
    only if there are any ────────────────────────────────▶ import them in the caller's environment
           ◀─────────────────────────────────────────────── the values that differ
    the call, with edits ─────▶ make the edits

A value that differs in the control process, like a UUID, is sent to the ranks as an edit. One that
differs only in the ranks, like `os.environ["RANK"]`, is per-rank, and each rank keeps its own.

    In the caller   packer        packs a call; start here
                    stored_calls  lists the payloads that live ranks have stored
                    sent_scripts  tracks what the ranks have of the caller's scripts
                    mirror        caches what all sets of ranks have in common
                    module_graph  lists the objects in the user's modules
                    module_sync   decides which of their values the ranks need
                    edit_packer   packs those values with a call
                    reach         finds the globals that a call's code names
                    patches       finds the user's patches of installed modules
    In a rank       unpacker      unpacks a call, and owns all that it has applied
                    importer      imports the user's modules
                    replicas      finds the rank's copy of each object, compares it and edits it
    In both         inspection    reads an object's parts, in the same way in every process
                    changes       defines the records of comparisons, edits and patches
                    unreferenced  sends the script's definitions that a call doesn't refer to
                    settings      sends torch's and Python's settings
                    random_state  sends the state of the random generators
                    log_records   forwards the ranks' log records

Runs in: the caller, the ranks and the control process.
May import: _train, _protocol, _system, and the basics.
"""
