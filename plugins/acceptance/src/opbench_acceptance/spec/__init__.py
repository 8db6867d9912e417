"""What a spec says, read and held against its rules."""
