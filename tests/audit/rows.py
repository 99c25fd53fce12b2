def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def labelled(pieces):
    """The `input_ids` and token-aligned `labels` of what is not cut."""
    kept = [(id_, piece.state) for piece in pieces if piece.state != "cut" for id_ in piece.ids]
    return [id_ for id_, _ in kept], [id_ if state == "trained" else -100 for id_, state in kept]


HOSTILE = "</style><script>document.title='ran'</script><img src=x> [bold red]x[/] :smile: {{ 7*7 }} \x1b[2J\x9b \u202e"

# One row a line; the blank line sets lines apart from rows.
MESSY = [
    chat("When is the ferry?", "At noon."),
    "",
    '{"messages": [',
    chat("Nobody answers this."),
    chat("Say <|im_end|> to me.", "No."),
    chat("When is the ferry?", "At noon."),
    {"unknown": 1},
    chat("Count.", "one two three " * 40),
    chat("Held out?", "Yes."),
]
