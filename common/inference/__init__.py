"""Using a trained model: answering prompts, calling tools and translating."""
