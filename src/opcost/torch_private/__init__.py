"""Every use of torch's private APIs, so that a new torch release has one place to break."""
