"""From a user's splits to one rank's batches, and its place among them."""
