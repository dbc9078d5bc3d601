"""Requests and groups: the rules and encodings that both ends of a call share."""
