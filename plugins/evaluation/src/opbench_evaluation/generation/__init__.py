"""The two tracks of `opbench generate`: a language model, or a coding agent."""
