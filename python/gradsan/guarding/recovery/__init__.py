"""rollback=True: returns to a good state where the run would have died."""
