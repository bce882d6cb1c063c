"""Making a rank's process look like the caller's: modules, settings, random state and logging.

A rank imports the user's modules itself. So what has to travel is how the caller has changed them
since its own import. To find that, a module is recorded as its import ends, and compared at a call.

    In the caller   packer      packs a call; start here
                    mirror      owns all that the caller knows, and has the import hook
                    records     records a module, and compares it later
                    reach       picks the changes that go with a call
                    literals    finds changes from before `import torchfoo`
                    patches     finds the user's patches of installed modules
    In a rank       opener      opens a call, and owns all that it has applied
    In both         changes, contents, spares, settings, random_state, log_records

Runs in: the caller and the ranks.
May import: _pickling, _world, _helpers, _cluster, _protocol, and the basics.
"""
