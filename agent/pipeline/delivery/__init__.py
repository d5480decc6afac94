"""The delivery step: sends results to their destinations."""
