"""From training to a folder that serves: its template, its stop tokens, and a base model made ready for chat."""
