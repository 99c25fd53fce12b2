"""A reply as it is trained, beside the same as it is served."""

from nemo_sft.templates.boundaries import shared_length

_MARGIN = 60
_LONGEST = 400


def side_by_side(message: int, trained: str, served: str) -> str:
    """Both texts run through the reply's stop token. What they share, away from where they differ, is left out."""
    same_start = shared_length(trained, served)
    same_end = shared_length(trained[same_start:][::-1], served[same_start:][::-1])

    def shown(text: str) -> str:
        start, end = max(0, same_start - _MARGIN), len(text) - max(0, same_end - _MARGIN)
        part = text[start:end]
        if len(part) > _LONGEST:
            part = f"{part[: _LONGEST // 2]} … {part[-_LONGEST // 2 :]}"
        return "…" * (start > 0) + part.replace("\n", "↵") + "…" * (end < len(text))

    return f"Up to the end of message {message}:\n  trained: {shown(trained)}\n  served:  {shown(served)}"
