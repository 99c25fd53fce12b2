"""Who wrote each token, which tokens are trained, and what is cut."""
