"""A transform in a module of its own, which a worker can import without the training frameworks."""


def spread(row):
    """Changes its argument, as users' functions do."""
    words = row.pop("words")
    return [{"text": f"w{word} w9"} for word in words] or None
