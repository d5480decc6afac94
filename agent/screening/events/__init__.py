"""User events: parsing, validation, impact preview, recording and reversal."""
