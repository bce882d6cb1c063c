"""Every use of another project's private API, each with its reason, by the project that owns it.

Runs in: any process.
May import: the basics.
"""
