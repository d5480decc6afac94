"""Formats findings, reasons, interpretations and events as text for reports, images and pages."""
