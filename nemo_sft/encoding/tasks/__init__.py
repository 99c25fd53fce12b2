"""A task says how a row is read, drafted and fitted: for SFT, Megatron-Bridge, preference pairs or prompts."""
