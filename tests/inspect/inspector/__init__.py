"""The inspector in a real browser, by topic. As a package, it shares one browser and server."""
