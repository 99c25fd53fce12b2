"""Lightning and Hugging Face Trainer integration."""
