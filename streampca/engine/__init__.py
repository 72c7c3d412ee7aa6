"""The engine plans passes over rows and runs them. It knows no verbs."""
