"""The tensors under guard, and the copies that a bad step returns to."""
