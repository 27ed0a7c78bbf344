"""Process groups and collectives. They know nothing of experts."""
