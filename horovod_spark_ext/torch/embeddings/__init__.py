"""Embedding tables of which each worker holds a range of the rows.

``layers`` has what a network is built from, and needs no process group. A fit hands the network to
``parallel.tables``, which fetches rows through ``exchange`` and trains them with ``updates``.
"""
