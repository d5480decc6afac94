"""The public function that formats a `Reason` of `Findings` as text."""

from agent.reporting.text.reason_messages import format_reason as worded

__all__ = ["worded"]
