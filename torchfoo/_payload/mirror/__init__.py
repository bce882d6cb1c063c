"""Making a rank's process look like the caller's: modules, settings, random state and logging.

A rank imports the user's modules itself, and then takes the caller's values, in place. Only what
its import has worked out from the rank, the environment or the host stays its own.

    In the caller   packer      packs a call; start here
                    shipment    packs the modules' values that go with it
                    reach       finds the globals that it can reach
                    delivery    gives the edits for those, less what live ranks have already
                    contents    reads large containers, tensors and caches for them
                    survey      lists all that the modules hold
                    outline     walks over their objects
                    mirror      owns all that the caller knows, and has the import hook
                    birthmarks  notes which objects an import has made
                    patches     finds the user's patches of installed modules
    In a rank       opener      opens a call, and owns all that it has applied
                    twins       makes the edits
                    own_values  finds what stays the rank's own
    In both         changes, spares, settings, random_state, log_records

Runs in: the caller and the ranks.
May import: _train, _protocol, _system, and the basics.
"""
