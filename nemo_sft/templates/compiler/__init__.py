"""An optional speed-up: Jinja's syntax tree to plain Python that writes the same text.

It relies on private names of Jinja and `json`, so only `templates/cache.py` imports it, late, and does without it if
that fails. The code need only be right when it returns: whatever it raises, Jinja renders the conversation again. A
template's own text reaches the code only through `repr`, and a value of an unknown type is left to the sandbox.
"""
