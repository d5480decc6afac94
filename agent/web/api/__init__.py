"""The JSON API: routes and response schemas."""
