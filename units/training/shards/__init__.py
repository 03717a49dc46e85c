"""Keeps a model's state on the slaves, who merge it among themselves.

The state is a few flat parts (`parts.py`), and a shard is one slave's range of each. A slave holds
them in its Store. The master's Rounds say who is to merge and copy what, and recover what is lost.
"""
