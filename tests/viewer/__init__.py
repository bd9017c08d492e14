"""The viewer, in Chromium. As a package, it can have a conftest of its own."""
