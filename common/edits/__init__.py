"""What is loaded only after a model file has been edited."""
