"""What each token weighs, and what is cut."""
