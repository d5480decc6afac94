"""The intake step: stores and indexes received instances."""
