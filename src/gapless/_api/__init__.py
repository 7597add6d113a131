"""The verbs: each checks its arguments and chooses a source and a sink."""
