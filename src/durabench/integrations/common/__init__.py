"""What several integrations share. Nothing here is public, and nothing imports a framework."""
