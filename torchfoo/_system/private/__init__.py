"""This package holds every use of another project's private API, with its reason, by project.

Runs in: any process.
May import: the basics.
"""
