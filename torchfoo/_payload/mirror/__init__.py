"""This package makes a rank's process look like the caller's: modules, settings, seeds and logging.

Each rank imports the user's modules, and then takes the caller's value of everything that a fresh
import wouldn't reproduce. An experiment tells which values those are:

    caller                      each rank                   control process
    survey its modules ───────▶ import them, and compare
           ◀─────────────────── the places that differ
    only if there are any ────────────────────────────────▶ import them in the caller's environment
           ◀─────────────────────────────────────────────── the places that differ
    the call, with edits ─────▶ make the edits

A place that differs in the control gets an edit. One that differs only in ranks is their own.

    In the caller   packer      packs a call; start here
                    mirror      holds what all sets of ranks have in common
                    survey      lists the objects in the user's modules
                    delivery    decides which of their values the ranks need
                    shipment    packs those values with a call
                    reach       finds the globals that a call's code names
                    patches     finds the user's patches of installed modules
    In a rank       opener      opens a call, and owns all that it has applied
                    importer    imports the user's modules
                    replicas    finds the rank's copy of each object, compares it and edits it
    In both         reading     reads an object's parts, alike in every process
                    changes     defines the records of comparisons, edits and patches
                    unmentioned sends the script's definitions that a call doesn't mention
                    settings, random_state and log_records send what their names say

Runs in: the caller, the ranks and the control process.
May import: _train, _protocol, _system, and the basics.
"""
