"""Conversations: from rows to tokens with a loss mask, and to packed micro-batches."""
