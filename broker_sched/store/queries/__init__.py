"""All SQL, by subject. Each function takes the connection of an open transaction."""
