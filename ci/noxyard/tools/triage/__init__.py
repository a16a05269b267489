"""Traces a model that misbehaves to the node, the optimizer, the release and the commit."""
