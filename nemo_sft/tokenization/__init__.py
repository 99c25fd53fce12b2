"""One small interface over Hugging Face tokenizers, tiktoken and the fast encoder."""
