"""Steps prepare the stored rows before their components are found."""
