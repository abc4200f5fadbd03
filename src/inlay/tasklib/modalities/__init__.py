"""The kinds of item that a task takes: photos, text and sound. Each has a folder.

Its `__init__.py` has the `Modality`, and its `encoder.py` turns one item into a graph's inputs. A session needs no more
than those. Its `reader.py` finds the items in the user's files, and only the commands import that.
"""
