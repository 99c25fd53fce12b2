"""`nemo-sft train`: a whole run of `PackedTrainer`, from flags and a YAML file."""
