"""What `kernelpro init` writes into a project."""
