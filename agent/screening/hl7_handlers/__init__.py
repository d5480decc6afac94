"""Handlers that turn inbound HL7 messages into events, or hold them for review."""
