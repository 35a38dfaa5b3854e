"""Code that only some recipes in config/ need."""
