"""Training adapters on a frozen model, which may be held in 4 bits."""
