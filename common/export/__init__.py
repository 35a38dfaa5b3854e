"""Getting a model into llama.cpp and Ollama."""
