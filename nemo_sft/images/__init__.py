"""Images: from a row's references, through slots among its tokens, to a batch's pixels. Pillow is imported late."""
