"""The claim check: a large body is stored as an object, and its message carries a reference to it.

Each destination gets its own object, so nothing counts references. Retries and failures keep their message's object.
"""
