"""The loader and the loss inside other frameworks' loops."""
