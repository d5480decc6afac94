"""The web application for coordinators, radiologists and administrators, and its JSON API."""
