"""Jinja's syntax tree to plain Python that writes the same text.

The code need only be right when it returns: whatever it raises, Jinja renders the conversation again. A template's own
text reaches the code only through `repr`, and each shortcut leaves to the sandbox what it does not know the type of.
"""
