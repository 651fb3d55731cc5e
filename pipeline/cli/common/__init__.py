"""What several commands share. Each module one level up is a command."""
